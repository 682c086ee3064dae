"""The engine-core command."""
