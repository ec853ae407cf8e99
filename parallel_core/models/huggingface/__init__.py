"""Hugging Face folders: their configs, their weight names and their files."""
