"""The operator's own code in a core. It is named at launch, so a client sends only a method's name
and plain data."""

import logging
import pkgutil
import reprlib
from typing import Any

import msgspec

from engine_core.proto.errors import ConfigError, InvalidRequestError, RequestFailedError

logger = logging.getLogger(__name__)


class Extension:
    def __init__(self, class_name: str | None) -> None:
        self._object: Any = None
        self._methods: list[str] = []
        self.has_run = False
        if class_name is None:
            return
        try:
            kind = pkgutil.resolve_name(class_name)
            if not isinstance(kind, type):
                raise TypeError("it is not a class")
            self._object = kind()
        except Exception as error:
            raise ConfigError(
                f"Cannot make the worker_extension_cls {class_name!r}: {error!r}. Give it as "
                "module.Class, with the module installed or on the core's PYTHONPATH."
            ) from None
        self._methods = [n for n in dir(kind) if n[0] != "_" and callable(getattr(kind, n))]

    def offer(self, **parts: object) -> None:
        """They become its attributes."""
        if self._object is not None:
            vars(self._object).update(parts)

    def call(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        if method not in self._methods:
            remedy = f"Try {', '.join(self._methods) or 'adding a public method'}"
            if self._object is None:
                remedy = "Launch the core with --worker-extension-cls"
            message = f"The core has no method {reprlib.repr(method)}. {remedy}."
            raise InvalidRequestError(message, "method")
        self.has_run = True
        try:
            result = getattr(self._object, method)(*args, **kwargs)
        except Exception as error:
            logger.exception("The extension's %s failed.", method)
            raise RequestFailedError(f"{method} raised {error!r:.1000}") from None
        try:
            return msgspec.msgpack.decode(msgspec.msgpack.encode(result))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise RequestFailedError(f"{method} must return plain data: {error}") from None
