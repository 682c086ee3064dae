"""Calls that go to every core, and keeping the cores in one state."""
