"""Chooses the engine's settings from the hardware and a model's sizes."""
