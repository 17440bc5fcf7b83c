"""Runs compiled models. Nothing here imports torch or transformers."""
