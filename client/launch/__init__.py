"""Cores on a Ray cluster. Ray places them, and tokens go over our own sockets."""
