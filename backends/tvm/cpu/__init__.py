"""Generates, plans and runs the kernels for CPUs."""
