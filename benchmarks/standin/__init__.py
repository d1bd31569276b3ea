"""Stand-ins: real GGUF files of published models' shapes and tensor types, with made-up weights."""
