"""Estimates what models would take of the memory, from their checkpoints and options.

A native model is built on matrices that are never written, and so take no memory. That gives its
packed size and its caches exactly. The memory of a step is a rule of thumb.
"""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from engine_core.backends import host
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import Backend
from engine_core.backends.select import create_backend, place_core
from engine_core.core.model_set import open_model_set
from engine_core.core.sizing import plan_pool, wanted_pool_bytes
from engine_core.kv_cache.layout import KvSpec
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Measure, ModelDescription
from engine_core.proto.config import EngineConfig, ResolvedConfig
from engine_core.proto.errors import EngineError
from engine_core.proto.survey import HOST, Estimate, Memory, Survey
from engine_core.runner.heads.interface import MAX_SCORED_ROWS

LEAST_CONTEXT = 8192
"""Models take turns sooner than leave one a shorter context than this, or than max_model_len."""

PROCESS_BYTES = 100 * 2**20
TORCH_BYTES = 500 * 2**20
CUDA_BYTES = 2**30
"""On the GPU and on the host alike."""

FLOATS_PER_HIDDEN = 24
"""What a step's buffers hold for a token, in multiples of the hidden size."""


class _MeasuringBackend(CpuBackend):
    """It chooses formats and sizes caches as another backend does, and has room for any model."""

    def __init__(self, like: Backend[Any]) -> None:
        super().__init__(1, "float16")
        self._like, self.fast_format = like, like.fast_format

    def free_memory(self) -> int:
        return 2**62

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        return self._like.kv_block_bytes(kv_heads, head_dim, latent)


def survey(models: Sequence[tuple[EngineConfig, int]]) -> Survey:
    free = host.free_memory()  # before torch or a model takes any
    found = Survey([], {HOST: Memory(free, free)}, host.usable_cores())
    for config, cores in models:
        try:
            place_core(config, cores - 1)  # which refuses more cores than there are GPUs for
            found.estimates.append(estimate := estimate_model(place_core(config, 0)))
        except EngineError as error:
            found.error = str(error)
            break
        for device in (each for seat in range(cores) for each in estimate.devices(seat)):
            if device not in found.memories:
                found.memories[device] = _gpu_memory(device)
    return found


def estimate_model(config: EngineConfig) -> Estimate:
    """`config.device` must be settled."""
    backend = create_backend(replace(config, threads=1))
    opened = open_model_set(config, backend)
    config, main, context = opened.config, opened.main, opened.context
    own = _measure(main, backend, opened.checkpoint, with_mtp=bool(opened.load_mtp))
    drafts = [_measure(each, backend, opened.checkpoint) for each in opened.drafts]

    on_gpu, ranks = backend.dedicated_memory, config.tensor_parallel_size
    caches = [spec for each in (own, *drafts) for spec in each.caches]
    _, step_tokens, layout, footprint = plan_pool(config, main, caches, backend.block_size, context)
    # Ranks divide the heads, down to one each.
    heads = min((spec.kv_heads for spec in caches if isinstance(spec, KvSpec)), default=ranks)
    page_bytes = math.ceil(layout.page_bytes / min(ranks, heads))
    least = page_bytes * footprint.pages(config.max_model_len or min(context, LEAST_CONTEXT))
    wanted = wanted_pool_bytes(config, context, footprint, page_bytes, dedicated=on_gpu)

    is_mapped = main.quantization and not on_gpu and own.weight_bytes <= config.weight_cache_bytes
    mapped = own.weight_bytes if is_mapped else 0
    weights = (own.weight_bytes - mapped) // ranks + sum(each.weight_bytes for each in drafts)
    weights += own.tower_weights * (2 if on_gpu else 4)
    uses_torch = own.tower_weights or ranks > 1 or backend.name != "cpu" or not main.measure
    process = CUDA_BYTES if on_gpu else TORCH_BYTES if uses_torch else PROCESS_BYTES
    return Estimate(
        rank_bytes=weights + process + _step_bytes(config, main, step_tokens),
        least_pool_bytes=config.kv_cache_memory_bytes or least,
        wanted_pool_bytes=config.kv_cache_memory_bytes or wanted,
        is_pool_fixed=config.kv_cache_memory_bytes is not None,
        mapped_bytes=mapped,
        host_bytes=CUDA_BYTES if on_gpu else 0,
        ranks=ranks,
        first_gpu=int(config.device.partition(":")[2]) if on_gpu else None,
        gpu_memory_utilization=config.gpu_memory_utilization,
    )


def _measure(
    model: ModelDescription, backend: Backend[Any], checkpoint: Checkpoint, with_mtp: bool = False
) -> Measure:
    if not model.measure:
        return _guess(model, backend, checkpoint)
    found = model.measure(_MeasuringBackend(backend))
    if not with_mtp:
        return found
    last = [spec for spec in found.caches if isinstance(spec, KvSpec)][-1:]
    return found._replace(
        weight_bytes=found.weight_bytes + found.mtp_bytes, caches=[*found.caches, *last]
    )


def _guess(model: ModelDescription, backend: Backend[Any], checkpoint: Checkpoint) -> Measure:
    """For transformers' modules, whose caches are known only once they have run."""
    settings = checkpoint.read_json("config.json")
    settings |= settings.get("text_config") or {}

    def first(*names: str, default: int) -> int:
        return next((n for n in map(settings.get, names) if isinstance(n, int) and n > 0), default)

    heads = first("num_attention_heads", "n_head", "n_heads", default=1)
    kv_heads = first("num_key_value_heads", "num_kv_heads", default=heads)
    head_dim = first("head_dim", default=model.hidden_size // heads)
    layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    is_half = (settings.get("dtype") or settings.get("torch_dtype")) in ("float16", "bfloat16")
    cache = KvSpec(backend.kv_block_bytes(kv_heads, head_dim), kv_heads)
    return Measure(model.num_weights * (2 if is_half else 4), [cache] * layers)


def _step_bytes(config: ResolvedConfig, model: ModelDescription, step_tokens: int) -> int:
    scored = max(config.max_num_seqs, MAX_SCORED_ROWS) * ("generate" in model.supported_tasks)
    # Sampling may copy the logits.
    return 4 * (step_tokens * FLOATS_PER_HIDDEN * model.hidden_size + 2 * scored * model.vocab_size)


def _gpu_memory(device: str) -> Memory:
    import torch

    return Memory(*torch.cuda.mem_get_info(torch.device(device)))
