"""Turns text into vectors with a BERT model, on the CPU."""
