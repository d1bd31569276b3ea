"""Holds the conversations, requests their replies and stores them."""
