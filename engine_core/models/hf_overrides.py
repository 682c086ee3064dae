"""Applies the `hf_overrides` option to a model's config.json.

As in vLLM, a key replaces the model's value, but a nested config such as `text_config` is merged
key by key. Rope settings have an old spelling and a new one. An override in either takes effect,
whichever the file uses.
"""

from typing import Any

Json = dict[str, Any]

_ROPE_NAMES = ("rope_scaling", "rope_parameters")
_ROPE_TYPE_NAMES = {"type", "rope_type"}

# The old spelling has these beside the scaling, so a new scaling must not lose them.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def apply_overrides(config: Json, overrides: Json, *, nested: bool = False) -> Json:
    result = dict(config)
    for key, value in overrides.items():
        merges = nested or (key.endswith("_config") and key != "quantization_config")
        if merges and isinstance(value, dict) and isinstance(config.get(key), dict):
            value = apply_overrides(config[key], value, nested=True)
        result[key] = value
    return result | _rope_settings(config, overrides, nested)


def _rope_of(settings: Json) -> Any:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def _rope_settings(config: Json, overrides: Json, nested: bool) -> Json:
    """The new settings, under each name that the file or the overrides have for them."""
    if not overrides.keys() & {*_ROPE_NAMES, *_BESIDE_SCALING}:
        return {}
    old, new = _rope_of(config), _rope_of(overrides)
    if not isinstance(old, dict) or not isinstance(new, dict):
        return {}  # whatever reads them refuses them
    if overrides.keys() & _ROPE_NAMES and not (nested and new):
        old = {key: old[key] for key in _BESIDE_SCALING if key in old}
    elif new.keys() & _ROPE_TYPE_NAMES:
        old = {key: value for key, value in old.items() if key not in _ROPE_TYPE_NAMES}
    beside = {key: overrides[key] for key in _BESIDE_SCALING if key in overrides and key in old}
    rope = apply_overrides(old | beside, new, nested=True) or None
    return {name: rope for name in _ROPE_NAMES if name in config or name in overrides}
