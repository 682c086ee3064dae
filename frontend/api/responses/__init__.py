"""OpenAI's Responses API, which Open Responses also specifies."""
