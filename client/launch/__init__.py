"""Starting cores and restarting them, on this machine or on a Ray cluster."""
