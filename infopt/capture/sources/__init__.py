"""Finds and loads source models."""
