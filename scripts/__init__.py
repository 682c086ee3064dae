"""Measurements that are not installed. Run one from the repository's root, with `python -m`."""
