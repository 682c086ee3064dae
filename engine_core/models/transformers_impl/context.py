"""The context of a model that transformers runs, and which of longrope's two scalings it gets.

transformers picks the scaling by the highest position in a batch, so one request could change
another's answer. Here the engine's options pick it once, for every request.
"""

from typing import Any, NamedTuple

_DEFAULT_LENGTH = 2048
_LONG_SETTINGS = {"short_factor": "long_factor", "short_mscale": "long_mscale"}


class Context(NamedTuple):
    max_model_len: int
    long_rope: bool


def settle_context(text_config: Any, asked: int | None) -> Context:
    """If `asked` passes longrope's original length, the long settings replace the short ones.

    Otherwise the context ends at that length, where transformers would switch.
    """
    longest: int = getattr(text_config, "max_position_embeddings", None) or _DEFAULT_LENGTH
    given = getattr(text_config, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer.
    ropes = [each for each in (given, *given.values()) if isinstance(each, dict)]
    switching = [rope for rope in ropes if rope.get("rope_type") == "longrope"]
    original = min([longest, *(int(r["original_max_position_embeddings"]) for r in switching)])
    if not switching or asked is None or asked <= original:
        return Context(original, long_rope=False)
    for rope in switching:
        rope |= {short: rope[long] for short, long in _LONG_SETTINGS.items() if long in rope}
    return Context(longest, long_rope=True)
