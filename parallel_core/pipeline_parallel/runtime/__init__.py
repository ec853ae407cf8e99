"""Runs a schedule on real ranks."""
