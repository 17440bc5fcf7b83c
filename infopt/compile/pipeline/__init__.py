"""The pass pipeline: what a pass is, how recipes name passes, and the order in which they run."""
