"""Turning a step's plan into tokens."""
