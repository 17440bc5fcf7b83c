"""Passes that shrink the key-value cache."""
