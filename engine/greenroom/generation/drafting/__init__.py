"""Guesses the next few tokens, so that one window can check them all."""
