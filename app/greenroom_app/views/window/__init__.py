"""The main window, which holds the pages."""
