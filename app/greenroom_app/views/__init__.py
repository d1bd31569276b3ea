"""The Qt widgets. They show the state and send it commands."""
