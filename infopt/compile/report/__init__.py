"""What a compile did: its `contents` are `gathered` once, and saved as JSON and as a `page` with `charts`."""
