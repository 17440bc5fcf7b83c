"""The text that passes learn from, with its activations, gradients and predictions."""
