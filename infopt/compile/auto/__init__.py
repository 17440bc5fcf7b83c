"""Finds the fastest recipe within a budget.

The passes say what they could do and what it should cost. A `roofline`, fitted on a `probe`, turns that into speed, so
that thousands of `candidates` can be ranked. The `search` builds the most promising and has them measured.
"""
