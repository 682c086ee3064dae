"""The block store: cached blocks in a folder or a Redis server, where they outlive their core."""
