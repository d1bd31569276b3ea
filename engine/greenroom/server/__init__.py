"""Serves a loaded model over HTTP, through OpenAI's and Anthropic's APIs."""
