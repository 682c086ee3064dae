"""The package's extras: what needs one says which, and nothing else mentions that it is missing.

Nothing here imports what it looks for.
"""

import logging
from importlib.util import find_spec

from engine_core.proto.errors import ConfigError, InvalidRequestError

OLDEST_TORCH = (2, 11)  # as in pyproject.toml, which binds only those who install the extra


def missing(module: str, extra: str) -> str | None:
    """If `module` is not installed, a sentence that says so and names the `extra` that has it."""
    return None if find_spec(module) else f"{module} is not installed. {_remedy(extra)}"


def torch_obstacle(extra: str = "torch") -> str | None:
    """As `missing`, and also for a torch that is too old."""
    if obstacle := missing("torch", extra):
        return obstacle
    from importlib.metadata import distributions  # a slow import, and every process loads this file

    found = next(iter(distributions(name="torch")), None)
    if found and tuple(map(int, found.version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return f"torch {found.version} is older than {oldest}. {_remedy(extra)}"
    return None


def require_torch(feature: str) -> None:
    """`feature` is the subject of the error's sentence, such as "The reference backend"."""
    if obstacle := torch_obstacle():
        raise ConfigError(f"{feature} needs torch, but {obstacle}")


def require_for_images(module: str, param: str) -> None:
    """Refuses a request whose `param` has images, if the `module` that handles them is missing."""
    if obstacle := missing(module, "images"):
        raise InvalidRequestError(f"This frontend cannot take the image, since {obstacle}", param)


def hide_missing_torch_notice() -> None:
    """transformers warns on import that "Models won't be available", which is untrue of ours."""
    logging.getLogger("transformers").addFilter(
        lambda record: not str(record.msg).startswith("PyTorch was not found")
    )


def _remedy(extra: str) -> str:
    return f"Install the `{extra}` extra: pip install 'engine-core[{extra}]'"
