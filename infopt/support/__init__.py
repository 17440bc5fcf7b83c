"""What every layer may use: files, caches, plugins, progress and the machine."""
