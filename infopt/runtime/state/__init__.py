"""Shares out and bounds the state that sequences keep between steps."""
