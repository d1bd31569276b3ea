"""The server without a model: it lists this PC's models, and forwards each request to a child process that runs one."""
