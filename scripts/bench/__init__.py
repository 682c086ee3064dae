"""What one feature of the engine gains or costs."""
