"""Passes that add a drafter for speculative decoding."""
