"""Passes that remove work from the model, and recover what that loses."""
