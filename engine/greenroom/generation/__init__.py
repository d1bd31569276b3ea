"""Turns a prompt's tokens into a reply: prefill, decode steps, sampling and speculative decoding."""
