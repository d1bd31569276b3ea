"""Parses a model's Markdown as it streams, for display and export. It uses no Qt."""
