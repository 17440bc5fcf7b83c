"""Runs encoders: embedders and cross-encoders."""
