"""Lists the available models and downloads them."""
