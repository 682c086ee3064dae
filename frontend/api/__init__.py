"""Answering JSON requests, whatever their dialect and however they arrive."""
