"""Each core's state, load and speed, for people and for scripts."""
