"""Gives a runner the head, the drafter and the inputs that its model can use."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from engine_core.backends.interface import Backend
from engine_core.models.formats import ROUNDINGS
from engine_core.models.interface import Model, ModelDescription, MtpModel
from engine_core.proto.config import ResolvedConfig
from engine_core.runner.drafting.draft_model import ModelDrafter
from engine_core.runner.drafting.interface import Drafter, Observer
from engine_core.runner.drafting.mtp import MtpDrafter
from engine_core.runner.drafting.ngram import NgramDrafter
from engine_core.runner.drafting.pricing import step_cost
from engine_core.runner.heads.generation import GenerationHead
from engine_core.runner.heads.interface import Head
from engine_core.runner.heads.picks import Picks, ProcessedPicks
from engine_core.runner.heads.pooling import PoolingHead
from engine_core.runner.inputs.adapters import AdapterCache, AdapterSlots
from engine_core.runner.inputs.images import Images
from engine_core.runner.inputs.interface import Input
from engine_core.runner.inputs.rope_positions import RopePositions
from engine_core.runner.inputs.token_types import TokenTypes
from engine_core.runner.model_runner import ModelRunner
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import SequenceKey

CACHED_ADAPTERS_PER_SLOT = 4
"""How many adapters stay in host memory, beside those that requests hold."""


class Loaded(NamedTuple):
    description: ModelDescription
    model: Model[Any]


class RunnerParts(NamedTuple):
    runner: ModelRunner
    adapters: AdapterCache | None
    cache_droppers: list[Callable[[], None]]  # each frees something computed from the weights
    check: Callable[[SequenceKey], Future[None] | None] | None  # of an output, against its schema


def assemble_runner(
    config: ResolvedConfig,
    backend: Backend[Any],
    main: Loaded,
    drafts: Sequence[Loaded],
    mtp: MtpModel[Any] | None,
    files: dict[str, bytes],
    eos: frozenset[int],
) -> RunnerParts:
    """The core refuses a request that needs an input which is left out here."""
    description, model = main
    head: Head
    check = None
    if model.pooler:
        head = PoolingHead(model.pooler)
    else:
        samplers = Samplers(files, description.vocab_size, eos)
        drafter, observe = _drafter(config, backend, samplers, main, drafts, mtp)
        picks = Picks if config.logprobs_mode == "raw_logprobs" else ProcessedPicks
        most_guesses = config.num_speculative_tokens
        head = GenerationHead(model, backend, samplers, picks, drafter, observe, most_guesses)
        check = samplers.grammars.check

    inputs: list[Input] = []
    cache_droppers: list[Callable[[], None]] = []
    adapters = encode = None
    if description.num_token_types > 1:
        inputs.append(TokenTypes())
    if model.tower and description.image_tokens:
        images = Images(model.tower, backend, description.hidden_size, description.image_tokens)
        encode = images.encode
        inputs += [images, RopePositions(model.tower)]
        cache_droppers.append(images.drop_encodings)
    if model.adapters:
        adapters = AdapterCache(model.adapters, CACHED_ADAPTERS_PER_SLOT * config.max_loras)
        inputs.append(AdapterSlots(model.adapters, adapters, config.max_loras))
    runner = ModelRunner(model, head, inputs, encode)
    return RunnerParts(runner, adapters, cache_droppers, check)


def _drafter(
    config: ResolvedConfig,
    backend: Backend[Any],
    samplers: Samplers,
    main: Loaded,
    drafts: Sequence[Loaded],
    mtp: MtpModel[Any] | None,
) -> tuple[Drafter, Observer | None]:
    bits = (main.description.quantization or ROUNDINGS[main.model.dtype]).bits
    weights, gpu = main.description.num_weights, backend.large_steps
    waits = config.async_scheduling and backend.asynchronous
    cost = step_cost(weights / config.tensor_parallel_size, bits, gpu=gpu, waits=waits)
    if mtp or gpu:  # where rows are cheap, or guesses many, their experts are most of their cost
        cost = cost.with_experts(main.description.routed_weights / weights)
    if mtp:
        drafter = MtpDrafter(mtp, backend, samplers, cost, mtp.num_weights / weights)
        return drafter, drafter.observe
    if not drafts:
        return NgramDrafter(cost), None
    [(description, model)] = drafts
    return ModelDrafter(model, samplers, cost, description.num_weights / weights), None
