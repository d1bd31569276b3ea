"""The app's state and the commands that change it. It imports no widgets, so it runs without a window."""
