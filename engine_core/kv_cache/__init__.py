"""Bookkeeping of the paged KV cache. The tensors themselves belong to a backend."""
