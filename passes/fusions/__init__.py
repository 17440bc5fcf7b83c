"""Lossless rewrites that every build applies."""
