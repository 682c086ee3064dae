"""The OpenAI dialect: its requests, answers and errors. It has no I/O."""
