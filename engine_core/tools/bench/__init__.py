"""Benchmarks: what is sent, how it is timed, and what the timings mean."""
