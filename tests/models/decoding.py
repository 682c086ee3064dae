"""Loads a decoder and runs whole sequences through it, as the core would."""

import numpy as np

from engine_core.backends.select import create_backend
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.models.loader import load_decoder
from engine_core.proto.config import make_config
from tests.backends.batches import Chunk, interleave, make_batch, scattered_tables


class Model:
    def __init__(self, model, max_model_len=None, **options):
        config = make_config(model=str(model), **options)
        with_weights = config.load_format != "dummy"
        self.checkpoint = Checkpoint.open(config.model, None, with_weights=with_weights)
        self.spec = read_spec(self.checkpoint)
        self.backend = create_backend(config)
        self.decoder = load_decoder(self.checkpoint, self.spec, self.backend, config)
        self.decoder.reserve(64, max_model_len or self.spec.max_model_len)

    def logits(self, prompts, most_chunk=None, seed=0):
        """After every token of every prompt: each prompt whole and alone, or chunked in company."""
        random, lengths = np.random.default_rng(seed), list(map(len, prompts))
        tables = scattered_tables(lengths, self.backend.block_size, random)
        steps = [[(index, 0, length)] for index, length in enumerate(lengths)]
        results = [[] for _ in prompts]
        for step in interleave(lengths, most_chunk, random) if most_chunk else steps:
            batch = make_batch(*(Chunk(prompts[i][at:end], at, tables[i]) for i, at, end in step))
            hidden = self.decoder.forward(batch)
            for place, (index, _, _) in enumerate(step):
                rows = range(*batch.row_starts[place : place + 2])
                results[index].append(self.backend.read(self.decoder.logits(hidden, rows)))
        return np.vstack([piece for pieces in results for piece in pieces])


def random_prompts(*lengths, vocab_size=500):
    random = np.random.default_rng(1)
    return [random.integers(vocab_size, size=length).tolist() for length in lengths]
