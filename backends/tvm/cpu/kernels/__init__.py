"""The CPU kernels, each a loop nest built with TVM's IR builder.

A token's arithmetic never depends on the other tokens of its step: every sum runs in an order fixed by the shapes.
"""
