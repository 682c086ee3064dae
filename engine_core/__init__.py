"""An LLM inference engine. The names in `public.py` are its interface, and are imported from here.

They are loaded on first use, so that a core starts without the frontends.
"""

import importlib as _importlib
import typing as _typing

from engine_core.proto.extras import hide_missing_torch_notice as _hide_missing_torch_notice

_hide_missing_torch_notice()

if _typing.TYPE_CHECKING:
    from engine_core.public import *  # noqa: F403

    __version__: str
else:

    def __getattr__(name: str) -> _typing.Any:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("engine-core")
        public = _importlib.import_module("engine_core.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
