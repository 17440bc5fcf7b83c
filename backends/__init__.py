"""The built-in backends. Each is one folder, found through the entry point group `infopt.backends`."""
