"""The engine's speed beside other engines, its peers."""
