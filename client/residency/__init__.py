"""Dividing memory among several models, and loading on demand those that do not fit together."""
