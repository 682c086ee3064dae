"""Keeps each model's answers in an output file to one set of weights. It has no I/O.

Each answer records what made it, as its `system_fingerprint`. That covers contents and no names or
paths, and leaves out the machine, the kernels and the sizes of the pool and the context.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.served_model import ServedModel
from engine_core.proto.errors import ConfigError
from engine_core.proto.messages import AdapterRef, ControlState, CoreInfo

DIGEST_CHARS = 12


class Origin(NamedTuple):
    """What an answer says of its maker."""

    model: str
    system_fingerprint: str | None  # older files have none
    weights_version: int


class _Fingerprint(NamedTuple):
    weights: str
    tokenizer: str
    dtype: str
    quantization: str
    adapter: str

    @classmethod
    def of(cls, info: CoreInfo) -> Self:
        given = (info.fingerprint.get(name, "none") for name in cls._fields)
        parts = (part.replace("-", "_") for part in given)  # as in compressed-tensors
        return cls(*(part[:DIGEST_CHARS] for part in parts))

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.removeprefix("fp_").split("-") + ["unknown"] * len(cls._fields)
        return cls(*parts[: len(cls._fields)])

    def __str__(self) -> str:
        return "fp_" + "-".join(self)


def maker(origin: Origin, catalog: Catalog) -> ServedModel:
    """The model that must agree with an earlier answer. It is the one of that name, or else the one
    that has been renamed, or else the first, which will say how it differs."""
    then = _Fingerprint.parse(origin.system_fingerprint or "")._replace(adapter="none")
    alike = (model for model in catalog.models if _Fingerprint.of(model.info) == then)
    return catalog.find(origin.model) or next(alike, catalog.models[0])


class Provenance:
    """Of one model's answers."""

    def __init__(
        self,
        file_name: str,
        earlier: Iterable[Origin],
        info: CoreInfo,
        names: Collection[str],
        adapters: Mapping[str, AdapterRef],
    ) -> None:
        """`names` are those of the model itself, and `adapters` are by name."""
        self._file_name, self._origins = file_name, set(earlier)
        self._launched = _Fingerprint.of(info)
        self._adapters = dict.fromkeys(names, "none")
        self._adapters |= {name: each.digest[:DIGEST_CHARS] for name, each in adapters.items()}
        self._weights = {0: self._launched.weights}  # by version

    def observe(self, states: Iterable[ControlState]) -> None:
        """Learn which weights each version stands for."""
        for state in states:
            if state.weights_digest:
                self._weights[state.weights_version] = state.weights_digest[:DIGEST_CHARS]

    def check(self, version: int) -> None:
        """Raise if answers from that version of the weights must not join the file's."""
        if version not in self._weights:  # some are still missing, so it answers nothing
            return
        for origin in sorted(self._origins, key=str):
            if origin.system_fingerprint:
                self._compare(origin.model, _Fingerprint.parse(origin.system_fingerprint), version)
            else:
                self._compare_labels(origin, version)

    def admit(self, model: str, version: int) -> str | None:
        """The fingerprint for a new answer, or None if its version came and went unobserved. It
        raises as `check` does."""
        if version not in self._weights:
            return None
        fingerprint = str(self._fingerprint(model, version))
        if (origin := Origin(model, fingerprint, version)) not in self._origins:
            self.check(version)
            self._origins.add(origin)
        return fingerprint

    def _fingerprint(self, model: str, version: int) -> _Fingerprint:
        adapter = self._adapters.get(model, "none")
        return self._launched._replace(weights=self._weights[version], adapter=adapter)

    def _compare(self, model: str, then: _Fingerprint, version: int) -> None:
        now = self._fingerprint(model, version)
        if model not in self._adapters:  # no new answer can have that name
            now = now._replace(adapter=then.adapter)
        compared = zip(then._fields, then, now, strict=True)
        if changes := [
            f"{name}: {old} then, {new} now" for name, old, new in compared if old != new
        ]:
            updated = f" An update has brought the weights to version {version}." if version else ""
            raise ConfigError(
                f"The answers in {self._file_name} came from {model!r}, and the model is no longer "
                f"the same ({'; '.join(changes)}).{updated} To go on, run the same command with "
                "the model as it was. For this one, choose another output file."
            )

    def _compare_labels(self, origin: Origin, version: int) -> None:
        """Without a fingerprint, a name and a version are all there is to go by."""
        model, _, then = origin
        if model not in self._adapters:
            raise ConfigError(
                f"The answers in {self._file_name} came from {model!r}, and the model is now "
                f"{next(iter(self._adapters))!r}. If the two are the same, add --served-model-name "
                f"{model}. If not, choose another output file."
            )
        if self._weights.get(then) != self._weights[version]:
            raise ConfigError(
                f"The answers in {self._file_name} came from version {then} of the weights, and "
                f"the engine has version {version}. Go back to those weights, under that version, "
                "or choose another output file."
            )
