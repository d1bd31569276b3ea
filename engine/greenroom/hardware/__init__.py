"""Probes this PC's GPU, CPU and RAM."""
