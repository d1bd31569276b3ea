"""Starts, supervises and queries the engine's process."""
