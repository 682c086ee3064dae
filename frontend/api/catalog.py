"""Which model a request means. It has no I/O.

A name is only ever looked up among those that the operator listed, and never taken for a path or a
repository. Each name, an adapter's too, belongs to one model.
"""

import reprlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.served_model import ServedModel
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import CoreInfo
from engine_core.proto.validation import can_do


@dataclass(frozen=True, slots=True)
class Catalog:
    """In each method, `name` is a request's `model` field, whatever that holds."""

    models: Sequence[ServedModel]  # in the operator's order

    def find(self, name: str) -> ServedModel | None:
        """The model that has this name, or an adapter of this name."""
        return next((m for m in self.models if name in m.names or name in m.adapters), None)

    def for_task(self, name: object, tasks: Collection[str]) -> ServedModel:
        """The model for a request that needs one of `tasks`."""
        able = [m for m in self.models if any(can_do(task, m.info) for task in tasks)]
        model = self._named(name, able or self.models)
        wanted = f"the task {_series(tasks, 'or')}"
        if not able:
            can = (f"{m.name!r} has {_series(m.info.supported_tasks, 'and')}" for m in self.models)
            message = f"No model here supports {wanted}: {', '.join(can)}."
        elif model and model not in able:
            message = f"{name!r} does not support {wanted}. Use {_choices(able)}."
        else:
            return model or _only(able, f"support {wanted}")
        raise InvalidRequestError(message, "model")

    def for_call(
        self, name: object, prefer: Callable[[CoreInfo], object] = lambda _: True
    ) -> ServedModel:
        """The model for a call that any of them could take. With no name it is the only one, or
        the only one that is preferred."""
        preferred = [m for m in self.models if prefer(m.info)] or self.models
        return self._named(name, self.models) or _only(preferred, "could take this call")

    def _named(self, name: object, choices: Sequence[ServedModel]) -> ServedModel | None:
        if name is None or name == "":
            return None
        if (model := self.find(checks.text("model", name))) is None:
            message = f"There is no model {reprlib.repr(name)} here. Use {_choices(choices)}."
            raise StatusError(404, "model_not_found", message, "model")
        return model


def _only(models: Sequence[ServedModel], ability: str) -> ServedModel:
    if len(models) > 1:
        message = f"Several models here {ability}. Set model to {_choices(models)}."
        raise InvalidRequestError(message, "model")
    return models[0]


def _choices(models: Iterable[ServedModel]) -> str:
    return _series((model.name for model in models), "or")


def _series(words: Iterable[str], conjunction: str) -> str:
    *most, last = map(repr, words)
    return f"{', '.join(most)} {conjunction} {last}" if most else last
