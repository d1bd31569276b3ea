"""The theme, widgets and dialogs that every page uses."""
