"""Sharding records, logical names, whole tensors, initialisation and dropout."""
