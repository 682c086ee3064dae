"""The dialect's table of routes. Its SDK can read OpenAI's /v1/models."""

from engine_core.frontend.api.anthropic.messages import count_tokens, create_message, error_body
from engine_core.frontend.api.dialect import Dialect

ANTHROPIC = Dialect(
    endpoints={"/v1/messages": create_message},
    lookups={("POST", "/v1/messages/count_tokens"): count_tokens},
    error_body=error_body,
)
