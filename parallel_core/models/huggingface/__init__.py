"""Hugging Face folders: reading and writing their files."""
