"""Tools and reasoning: showing them to a model, and reading them out of its reply."""
