"""Decoders that no native family covers, run through transformers' own modules."""
