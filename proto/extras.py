"""torch is an extra: what needs it says so, and nothing else mentions that it is missing."""

import logging
from importlib.metadata import distributions
from importlib.util import find_spec

from engine_core.proto.errors import ConfigError

OLDEST_TORCH = (2, 11)  # as in pyproject.toml, which binds only those who install the extra


def torch_obstacle(extra: str = "torch") -> str | None:
    """Why torch cannot be used, and how the `extra` cures that. It does not import torch."""
    remedy = f"Install the `{extra}` extra: pip install 'engine-core[{extra}]'"
    if find_spec("torch") is None:
        return f"torch is not installed. {remedy}"
    found = next(iter(distributions(name="torch")), None)
    if found and tuple(map(int, found.version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return f"torch {found.version} is older than {oldest}. {remedy}"
    return None


def require_torch(feature: str) -> None:
    """`feature` is the subject of the error's sentence, such as "The reference backend"."""
    if obstacle := torch_obstacle():
        raise ConfigError(f"{feature} needs torch, but {obstacle}")


def hide_missing_torch_notice() -> None:
    """transformers warns on import that "Models won't be available", which is untrue of ours."""
    logging.getLogger("transformers").addFilter(
        lambda record: not str(record.msg).startswith("PyTorch was not found")
    )
