"""The real scheduler, KV manager and router on a virtual clock, for planning capacity."""
