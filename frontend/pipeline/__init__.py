"""The path of a request through a frontend: prompts in, and text or vectors out."""
