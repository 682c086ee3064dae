"""Loads a model and runs whole sequences through it, as the core would."""

import dataclasses
import json
from itertools import chain, pairwise

import numpy as np
from safetensors.numpy import load_file, save_file

from engine_core.backends.select import create_backend
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Extras, Pooled
from engine_core.proto.config import make_config
from tests.backends.batches import interleave
from tests.pools import Pool


class Model:
    def __init__(self, model, **options):
        config = make_config(model=str(model), **{"threads": 1} | options)
        with_weights = config.load_format != "dummy"
        self.checkpoint = Checkpoint.open(config.model, None, with_weights=with_weights)
        self.backend = create_backend(config)
        self.description = open_model(self.checkpoint, config, self.backend)
        self.loaded = self.description.load(self.backend)
        self.context = config.max_model_len or self.description.max_model_len
        self.reserve()

    def reserve(self, sequences=4, length=256):
        self.pool, self._room = (
            Pool(self.backend, self.loaded.caches, sequences, length),
            (sequences, length),
        )
        self.loaded.reserve(self.pool.places, self.context)

    def _fit(self, lengths):
        if len(lengths) > self._room[0] or max(lengths) > self._room[1]:
            self.reserve(len(lengths), max(lengths))

    def logits(self, prompts, most_chunk=None, seed=0, slots=None):
        """After every token of every prompt: each prompt whole and alone, or chunked in company."""
        random, lengths = np.random.default_rng(seed), list(map(len, prompts))
        self._fit(lengths)
        steps = [[(index, 0, length)] for index, length in enumerate(lengths)]
        results = [[] for _ in prompts]
        for step in interleave(lengths, most_chunk, random) if most_chunk else steps:
            batch = self.pool.batch([(i, prompts[i][at:end], at) for i, at, end in step])
            hidden = self.loaded.forward(_adapted(batch, slots and [slots[i] for i, _, _ in step]))
            for place, (index, _, _) in enumerate(step):
                rows = range(*batch.row_starts[place : place + 2])
                results[index].append(self.backend.read(self.loaded.logits(hidden, rows)))
        return np.vstack([piece for pieces in results for piece in pieces])

    def pooled(self, prompts, types=None, slots=None, **options):
        """Of whole prompts, in one batch."""
        self._fit(list(map(len, prompts)))
        batch = self.pool.batch([(i, prompt, 0) for i, prompt in enumerate(prompts)])
        extras = types and Extras(token_type_ids=np.fromiter(chain(*types), np.int32))
        hidden = self.loaded.forward(_adapted(batch, slots), extras)
        rows = [range(*ends) for ends in pairwise(batch.row_starts.tolist())]
        return np.vstack(self.loaded.pooler.pool(hidden, [Pooled(r, **options) for r in rows]))


def _adapted(batch, slots):
    return dataclasses.replace(batch, adapter_slots=np.array(slots, np.int32)) if slots else batch


def random_prompts(*lengths, vocab_size=500):
    random = np.random.default_rng(1)
    return [random.integers(vocab_size, size=length).tolist() for length in lengths]


def weights_of(folder, file="model.safetensors"):
    return load_file(folder / file)


def rewrite(folder, changes, file="model.safetensors"):
    """Replaces or adds some tensors, and drops those given as None."""
    tensors = {name: x for name, x in (weights_of(folder, file) | changes).items() if x is not None}
    save_file(tensors, folder / file, metadata={"format": "pt"})
    return folder


def rename(folder, new_name, file="model.safetensors"):
    old = weights_of(folder, file)
    return rewrite(folder, dict.fromkeys(old) | {new_name(name): old[name] for name in old}, file)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
