"""Tracks the first-run set-up, from probing the PC to a loaded model."""
