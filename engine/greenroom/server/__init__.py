"""Serves models over HTTP, through OpenAI's, Anthropic's and Ollama's APIs."""
