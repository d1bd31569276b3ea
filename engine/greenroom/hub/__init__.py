"""Gets model files onto this PC: the catalogue, downloads, discovery and conversion."""
