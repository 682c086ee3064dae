"""Fills weights from a checkpoint, a few rows at a time, after checking every name and shape."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import xxhash

from engine_core.backends.interface import (
    DTYPES,
    Backend,
    Encoding,
    HostArray,
    Tensor,
    WeightRegion,
)
from engine_core.models.cache_folder import CacheFolder
from engine_core.models.checkpoint import WEIGHTS_FILE, Checkpoint
from engine_core.models.formats import Formats, convert, own_quantization, size_of, types_of
from engine_core.models.interface import VisionTower
from engine_core.models.naming import Naming
from engine_core.models.outliers import find_outliers
from engine_core.models.sources import open_source
from engine_core.models.tensor_sources import (
    DummyTensor,
    SourceTensor,
    TensorDigest,
    WeightSource,
    list_file,
)
from engine_core.models.weight_cache import fill_through, open_cache, recall_names
from engine_core.models.weight_table import (
    Source,
    WeightTable,
    as_taken,
    describe_faults,
    misshapen,
    some_of,
)
from engine_core.models.weights import Slot, Weights
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)


class Loader:
    """Make `empty_weights`, build a model on them, and then `fill` them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: WeightSource | None,
        config: EngineConfig,
        naming: Naming,
        declared_dtype: str | None,
        last_layer: str | None = None,
        fast: str | None = None,
    ) -> None:
        """With no source, the weights are made up."""
        self._checkpoint, self._config, self._naming = checkpoint, config, naming
        self._last_layer, self._fast = last_layer, fast  # as in `Formats`
        self._folders: list[str] = []
        self._aliases: dict[str, str | None] = {}
        self._digests: dict[str, str] = {}
        self._context: tuple[object, ...] = ()
        self._source = source
        self._tensors = naming.apply(source.tensors.values()) if source else {}
        dtypes = {
            each.encoding for name, each in self._tensors.items() if naming.sets_dtype(name, each)
        }
        if not source and declared_dtype in DTYPES:
            dtypes = {declared_dtype}
        is_rounded = own_quantization(config) or (fast and dtypes - {"float32"})
        self._own_dtype = str(dtypes.pop()) if len(dtypes) == 1 else "float32"
        self._quantized = any(each.quantized for each in self._tensors.values())
        # Exact floats are packed about as fast as they are read, so a copy of them would not pay.
        self._cache = open_cache(config) if source and (self._quantized or is_rounded) else None
        self._region: WeightRegion | None = None

    def formats(self, backend: Backend[Any]) -> Formats:
        """Ask only once the head is settled."""
        return replace(self._usual_formats(backend), outliers=self._outliers)

    @cached_property
    def _outliers(self) -> frozenset[str]:
        if not (self._source and self._fast):
            return frozenset()
        find, names = partial(find_outliers, self._tensors), list(self._tensors)
        return frozenset(
            recall_names(self._cache, self._source.files, names, find) if self._cache else find()
        )

    def _usual_formats(self, backend: Backend[Any]) -> Formats:
        """These need no weight to be read."""
        config = self._config
        if self._source and self._source.method:
            formats = Formats.mixed(config, self._tensors, backend)
        else:
            dtype = self._own_dtype if config.dtype == "auto" else config.dtype
            formats = Formats(dtype, own_quantization(config))
        return replace(formats, last_layer=self._last_layer, fast=self._fast)

    def add_folder(self, folder: str) -> None:
        """Takes in the tensors of a module that has a folder of its own, named after it."""
        self._folders.append(folder)
        if self._source:
            self._tensors |= {each.name: each for each in _list_folder(self._checkpoint, folder)}

    def settle_tie(self, embedding: str, head: str) -> bool:
        """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
        tensors, embedding, head = self._tensors, f"{embedding}.weight", f"{head}.weight"
        if head in tensors:
            if embedding in tensors and not _equal(tensors[embedding], tensors[head]):
                return False
            tensors[embedding] = tensors.pop(head)
        self._aliases[head] = embedding
        return True

    def skip(self, module: str) -> None:
        self._tensors.pop(f"{module}.weight", None)
        self._aliases[f"{module}.weight"] = None

    def check_room(self, backend: Backend[Any]) -> None:
        """For every tensor of the source, without a model."""
        count = sum(math.prod(each.shape) for each in self._tensors.values())
        self._check_room(backend, self._usual_formats(backend).size(count))

    def empty_weights(
        self, backend: Backend[Tensor], count: int, make: Callable[..., Weights[Tensor]] = Weights
    ) -> Weights[Tensor]:
        """Refuses a model of `count` weights that memory cannot hold, before any is allocated."""
        formats = self.formats(backend)
        self._check_room(backend, formats.size(count))
        backend.weight_memory.end_region()  # of other models
        return make(backend, formats)

    def fill(self, weights: Weights[Any], *context: object) -> str:
        """Returns a digest of the weights and of the `repr` of what else decides a result."""
        slots, backend = weights.slots, weights.backend
        if self._source:
            check(self._checkpoint, slots, self._tensors)
            self._report_widened(slots)
        if region := backend.weight_memory.end_region():
            self._check_room(backend, region.size)  # with padding and widening, which are now known
        if not self._source:
            self._digests = fill(slots, self._dummies(slots))
        elif region and self._cache:
            self._region = region
            self._digests = self._fill_through(self._cache, self._source, region, weights)
        else:
            self._digests = fill(slots, self._tensors)
        # They stay exact through any update, so they decide the bits as much as the weights do.
        if exact := sorted(name for name in self._outliers if name in slots and slots[name].format):
            logger.info(
                "Kept %d matrices exact for their outliers (%s).", len(exact), some_of(exact)
            )
            context = (*context, exact)
        self._context = context
        return _model_digest(context, {}, self._digests)

    def table(self, weights: Weights[Any], tower: VisionTower[Any] | None = None) -> WeightTable:
        dummies = self._dummies(weights.slots) | (tower.dummies if tower else {})
        of_tower = tower.digests if tower else {}
        slots = {name: _unmapping(self._region, slot) for name, slot in weights.slots.items()}
        for name, slot in slots.items():
            if self._fast and slot.format == self._fast:
                slots[name] = _narrowing(str((self._tensors or dummies)[name].encoding), slot)
        return WeightTable(
            slots=slots | (tower.slots if tower else {}),
            naming=self._naming,
            aliases=self._aliases | (tower.aliases if tower else {}),
            own_prefixes=(*(tower.prefixes if tower else ()), *(f"{f}." for f in self._folders)),
            list_tensors=self._list_all,
            origin=self._checkpoint,
            dummies=[] if self._source else list(dummies.items()),
            launch_digests=self._digests | of_tower,
            quantized={name: each for name, each in self._tensors.items() if each.quantized},
            model_digest=partial(_model_digest, self._context, of_tower),
        )

    def _fill_through(
        self, cache: CacheFolder, source: WeightSource, region: WeightRegion, weights: Weights[Any]
    ) -> dict[str, str]:
        """The cache holds the matrices. The rest is small, and is read each time."""
        checkpoint, tensors = self._checkpoint, self._tensors
        packed = {name: slot for name, slot in weights.slots.items() if slot.format}
        files = [*source.files, *(checkpoint.folder / f / WEIGHTS_FILE for f in self._folders)]
        layout = (
            region.layout,
            weights.share,
            checkpoint.read_json("config.json"),
            [(name, slot.shape, slot.format) for name, slot in packed.items()],
        )
        digests = fill_through(cache, region, files, layout, partial(fill, packed, tensors))
        return digests | fill({n: s for n, s in weights.slots.items() if n not in packed}, tensors)

    def _check_room(self, backend: Backend[Any], needed: float) -> None:
        if self._cache and needed > backend.free_memory():
            self._cache.wait_for_others()  # what they hold while they pack may soon be shared
        if needed <= (free := backend.free_memory()):
            return
        if backend.dedicated_memory:
            remedy = "a higher gpu_memory_utilization"
        elif self._quantized:
            remedy = "a checkpoint with fewer bits"
        else:
            remedy = "--quantization"
        raise ConfigError(
            f"The weights of {self._checkpoint.name!r} need {needed / 1e6:,.0f} MB, "
            f"and {free / 1e6:,.0f} MB are free. Try {remedy} or a smaller model."
        )

    def _report_widened(self, slots: Mapping[str, Slot]) -> None:
        sizes: dict[str, dict[str, float]] = defaultdict(dict)
        for name, slot in slots.items():
            tensor = self._tensors[name]
            if not isinstance(slot.format, Encoding):
                if tensor.quantized:
                    sizes["float32"][name] = size_of(tensor.shape, "float32")
            elif tensor.recoded:
                sizes["more bits"][name] = size_of(tensor.shape, slot.format)
        for format, own in sizes.items():
            logger.info(
                "%d tensors of %s (%s) are widened to %s, in which they take %s MB.",
                len(own),
                self._checkpoint.name,
                types_of([self._tensors[name] for name in own]),
                format,
                f"{sum(own.values()) / 1e6:,.1f}",
            )

    def _dummies(self, slots: Mapping[str, Slot]) -> dict[str, DummyTensor]:
        return {name: DummyTensor(name, s.shape, self._own_dtype) for name, s in slots.items()}

    def _list_all(self, checkpoint: Checkpoint) -> Iterator[SourceTensor]:
        yield from open_source(checkpoint.reopened()).tensors.values()
        for folder in self._folders:
            yield from _list_folder(checkpoint, folder)


def _unmapping(region: WeightRegion | None, slot: Slot) -> Slot:
    """Writing to a mapped file's pages would copy them one by one, and lose huge pages."""
    if not (region and slot.format):
        return slot

    def write(first: int, rows: object) -> None:
        region.unmap(keep=True)
        slot.write(first, rows)

    return slot._replace(write=write)


def _narrowing(dtype: str, slot: Slot) -> Slot:
    """A trainer's float32 weights give the bits of the 16-bit checkpoint that it would save."""

    def write(first: int, rows: HostArray) -> None:
        slot.write(first, convert(rows, dtype).astype(DTYPES[dtype]) if rows.itemsize > 2 else rows)

    return slot._replace(write=write)


def _list_folder(checkpoint: Checkpoint, folder: str) -> Iterator[SourceTensor]:
    for tensor in list_file(checkpoint.folder / folder / WEIGHTS_FILE):
        yield replace(tensor, name=f"{folder}.{tensor.name}")


def check(
    checkpoint: Checkpoint, slots: Mapping[str, Slot], tensors: Mapping[str, SourceTensor]
) -> None:
    faults = {
        "missing": slots.keys() - tensors.keys(),
        "unused": {
            t.name for name, t in tensors.items() if name not in slots and not t.is_filler()
        },
        "misshapen": misshapen(slots, tensors.items()),
    }
    if found := describe_faults(faults):
        raise ConfigError(
            f"The weights of {checkpoint.name!r} do not match its config.json: {found}."
        )


def fill(slots: Mapping[str, Slot], tensors: Mapping[str, Source]) -> dict[str, str]:
    """Returns a digest of each slot's contents, which does not depend on how files divide them."""
    digests = {}

    def read() -> Iterator[Callable[[], None]]:
        for name, slot in slots.items():
            tensor = as_taken(slot, tensors[name])
            digest = TensorDigest(tensor.encoding)
            for first, rows in tensor.runs():
                digest.update(rows)
                yield partial(slot.write, first, rows)
            digests[name] = str(digest)

    writes = read()
    with ThreadPoolExecutor(1) as reader:  # it reads the next run while this one is written
        coming = reader.submit(next, writes, None)
        while write := coming.result():
            coming = reader.submit(next, writes, None)
            write()
    return digests


def _model_digest(context: object, of_tower: Mapping[str, str], digests: Mapping[str, str]) -> str:
    """The context already covers a tower as it was launched."""
    rest = sorted(digests.items() - of_tower.items())
    return xxhash.xxh3_128_hexdigest(repr((rest, context)).encode())


def _equal(one: SourceTensor, other: SourceTensor) -> bool:
    """In their encodings and bytes. Two that differ are seldom read far."""
    if (one.shape, one.encoding) != (other.shape, other.encoding):
        return False
    ours, theirs = TensorDigest(one.encoding), TensorDigest(other.encoding)
    for (_, rows), (_, others) in zip(one.runs(), other.runs(), strict=True):
        ours.update(rows)
        theirs.update(others)
        if str(ours) != str(theirs):
            return False
    return True
