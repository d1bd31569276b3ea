"""Reads and writes GGUF files and their tensor types."""
