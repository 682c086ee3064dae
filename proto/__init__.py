"""What the frontend and the core agree on: messages, parameters, limits and errors."""
