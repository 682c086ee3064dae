"""Estimates how far any engine is from a model in float32, from the engine's answers alone.

The engine continues passages of a text at temperature 1, and gives the logprob of each token that
it samples. The float32 model then scores the same tokens. If r is a token's probability in float32
over its probability in the engine, the mean of `r - 1 - log(r)` is an unbiased estimate of their KL
divergence. It takes in all that the engine rounds: weights, activations, keys and values.
"""

import asyncio
from typing import NamedTuple, Protocol

import numpy as np

from engine_core.tools.bench.target import BenchError
from scripts.studies.divergence import Scorer, cut

PASSAGES = 8
LENGTH = 128
"""Of a passage, and of its continuation."""


class Sample(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]


class Sampler(Protocol):
    async def sample(self, prompt: list[int], output_len: int, seed: int) -> Sample:
        """Continue at temperature 1, with no filter. It may stop at an end-of-text token."""


class Original:
    """A model in float32, with a float32 KV cache, and the passages that engines continue."""

    def __init__(self, model: str, text: str, threads: int) -> None:
        self._scorer = Scorer(model, 2 * LENGTH + 1, threads, "float32")
        windows = cut(self._scorer.checkpoint, text, LENGTH + 1)
        if len(windows) < PASSAGES:
            raise BenchError(f"The text needs at least {PASSAGES * (LENGTH + 1)} tokens.")
        self._passages = windows[:: len(windows) // PASSAGES][:PASSAGES].tolist()

    async def divergence_of(self, engine: Sampler) -> float:
        asked = [engine.sample(each, LENGTH, seed) for seed, each in enumerate(self._passages, 1)]
        samples = await asyncio.gather(*asked, return_exceptions=True)
        # llama.cpp and its fork fail at a token that ends inside a character.
        failures = [each for each in samples if isinstance(each, BaseException)]
        if len(failures) > PASSAGES // 2:
            raise failures[0]
        log_ratios = np.concatenate(
            [
                self._logprobs(passage, sample.token_ids) - sample.logprobs
                for passage, sample in zip(self._passages, samples, strict=True)
                if isinstance(sample, Sample)
            ]
        )
        return float(np.mean(np.expm1(log_ratios) - log_ratios))

    def _logprobs(self, passage: list[int], continuation: list[int]) -> np.ndarray:
        padding = [0] * (LENGTH - len(continuation))
        rows = self._scorer.logprobs(np.array(passage + continuation + padding, np.int32))
        return rows[np.arange(len(continuation)), continuation].astype(np.float64)
