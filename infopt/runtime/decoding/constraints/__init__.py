"""Holds output to a JSON Schema, a regex, a grammar or the tools of a chat, with llguidance."""
