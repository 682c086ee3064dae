"""Checkpoints, model families and the one decoder that runs them."""
