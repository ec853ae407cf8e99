"""Partitions, regions and packing: arithmetic with no process group."""
