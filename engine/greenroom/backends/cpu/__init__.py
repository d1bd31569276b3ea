"""Runs a model without a GPU. All its arithmetic is native; Python only lists the calls."""
