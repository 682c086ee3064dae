"""Deciding what each step computes. Nothing here has I/O, a clock or randomness."""
