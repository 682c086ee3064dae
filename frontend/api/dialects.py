"""The dialects that the server and batch files speak, and which of them owns a path."""

from engine_core.frontend.api.anthropic.routes import ANTHROPIC
from engine_core.frontend.api.dialect import Dialect
from engine_core.frontend.api.openai.routes import OPENAI
from engine_core.frontend.api.responses.routes import RESPONSES

DIALECTS = (OPENAI, ANTHROPIC, RESPONSES)

ENDPOINTS = {path: each for dialect in DIALECTS for path, each in dialect.endpoints.items()}


def dialect_of(path: str) -> Dialect:
    """The dialect whose shape an error at that path has. A dialect owns its endpoints and every
    path below them, served or not. All other paths are OpenAI's."""
    for dialect in DIALECTS:
        if any(path == own or path.startswith(f"{own}/") for own in dialect.endpoints):
            return dialect
    return OPENAI
