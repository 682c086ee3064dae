"""What a frontend reads in a model's generation_config.json."""

from typing import Any

FILE_NAME = "generation_config.json"

SAMPLING_NAMES = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}
"""From the file's keys to the names in `SamplingParams`."""

IS_LIMIT = "max_new_tokens_is_limit"
"""A core adds this key. A `max_new_tokens` that its operator chose caps every request, as in vLLM,
while the model's own is only a default."""


def sampling_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    given = {ours: settings.get(key) for key, ours in SAMPLING_NAMES.items()}
    return {name: value for name, value in given.items() if value is not None}


def max_tokens_limit(settings: dict[str, Any]) -> int | None:
    return settings.get("max_new_tokens") if settings.get(IS_LIMIT) else None
