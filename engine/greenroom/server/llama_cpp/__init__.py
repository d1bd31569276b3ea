"""The routes that llama.cpp's server has of its own."""
