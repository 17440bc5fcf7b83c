"""Tool calls and reasoning: how a model writes them, and how they are read."""
