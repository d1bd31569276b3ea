"""The desktop app. It reaches the engine through its commands and HTTP API, and never imports torch."""
