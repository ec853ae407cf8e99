"""Reads the checkpoints of megatron-core."""
