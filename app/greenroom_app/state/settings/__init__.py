"""Stores the app's settings, and names the engine's for the user."""
