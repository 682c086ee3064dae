"""The core process: the engine, its socket and its loop."""
