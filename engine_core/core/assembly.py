"""From a config to a working engine: load the model, size the pool, join the parts."""

import logging
import uuid
from collections.abc import Callable
from typing import Any

import xxhash
from msgspec.structs import replace

from engine_core.backends.host import usable_cores
from engine_core.backends.interface import Backend
from engine_core.backends.select import create_backend
from engine_core.core.engine import EngineCore
from engine_core.core.extension import Extension
from engine_core.core.model_host import ModelHost
from engine_core.core.model_set import open_model_set
from engine_core.core.ranks.leader import load_on_ranks
from engine_core.core.ranks.team import Abandon
from engine_core.core.sizing import PoolSize, caches_of, plan_pool, reserve_pool
from engine_core.core.stored_blocks import join_store
from engine_core.kv_cache.layout import num_tables
from engine_core.kv_store.select import open_store
from engine_core.models.interface import ModelDescription
from engine_core.models.overridden_files import overridden_files, overrides_fingerprint
from engine_core.proto.config import EngineConfig, ResolvedConfig
from engine_core.proto.extras import require_torch
from engine_core.proto.launch import WHOLE_MACHINE, Share
from engine_core.proto.limits import MAX_N
from engine_core.proto.messages import CoreInfo
from engine_core.proto.model_files import eos_token_ids
from engine_core.runner.assembly import Loaded, assemble_runner
from engine_core.scheduling.encoder_cache import ImageTerms
from engine_core.scheduling.scheduler import Scheduler
from engine_core.scheduling.select import create_policy

logger = logging.getLogger(__name__)


def assemble_engine(
    config: EngineConfig,
    machine_shares: int = 1,
    abandon: Abandon | None = None,
    inherited_context: Callable[[], int | None] = lambda: None,
    share: Share = WHOLE_MACHINE,
) -> EngineCore:
    """By default the engine takes one in `machine_shares` of the CPUs and the free memory. Beside
    other models it also keeps to its `share`.

    Only a core that is a process of its own can `abandon` that, and so have more than one rank.
    `inherited_context` waits for the `max_model_len` that other cores have, if there are any.
    """
    # Everything that can refuse the config cheaply comes before the weights.
    create_policy(config)
    if (ranks := config.tensor_parallel_size) > 1:
        require_torch("A tensor_parallel_size above 1")
    extension, store = Extension(config.worker_extension_cls), open_store(config)
    threads = config.threads or usable_cores() // machine_shares
    config = replace(config, threads=max(1, threads // ranks))
    backend = create_backend(config, share.board)

    opened = open_model_set(config, backend)
    config, checkpoint, description = opened.config, opened.checkpoint, opened.main
    files = checkpoint.text_files(pools="generate" not in description.supported_tasks)
    files |= overridden_files(checkpoint, config)
    eos = frozenset(token for token in eos_token_ids(files) if 0 <= token < description.vocab_size)

    leading = None
    if ranks > 1:
        leading = load_on_ranks(config, checkpoint, description, backend, abandon, share.board)
    main = Loaded(description, leading or description.load(backend))
    drafts = [Loaded(each, each.load(backend)) for each in opened.drafts]
    mtp = opened.load_mtp(backend, main.model) if opened.load_mtp else None
    models = [each.model for each in (main, *drafts)] + ([mtp] if mtp else [])

    inherited = inherited_context()
    context = min(opened.context, inherited or opened.context)
    plan = plan_pool(config, description, caches_of(models), backend.block_size, context)
    size = reserve_pool(
        config,
        backend,
        models,
        plan,
        free_memory=(leading or backend).free_memory,
        machine_shares=machine_shares * ranks,
        inherited=inherited is not None,
        allowance=share.pool_bytes,
    )

    scheduler = Scheduler(
        config,
        num_pages=size.num_pages,
        footprint=plan.footprint,
        max_model_len=size.max_model_len,
        eos_token_ids=eos,
        whole_prompts=description.whole_prompts,
        images=_image_terms(main),
    )
    parts = assemble_runner(config, backend, main, drafts, mtp, files, eos)
    info = _describe(config, backend, main, size, scheduler, files, eos)
    extension.offer(model=main.model, backend=backend, config=config)
    host = ModelHost(backend, models, plan, size, extension, parts.cache_droppers)
    if store:
        join_store(config, store, info, host, scheduler)
    engine = EngineCore(
        info,
        scheduler,
        parts.runner,
        files,
        adapters=parts.adapters,
        check=parts.check,
        host=host,
        profile_dir=config.profile_dir,
    )
    engine.warm_up()
    return engine


def _image_terms(main: Loaded) -> ImageTerms | None:
    description, model = main
    if model.tower is None or (tokens := description.image_tokens) is None:
        return None
    return ImageTerms(model.tower.work, 2 * description.num_weights, tokens.see_each_other)


def _implementation(description: ModelDescription, backend: Backend[Any]) -> str:
    if description.implementation == "native":
        return description.implementation
    from engine_core.models.torch_bridge import Bridge  # it imports torch

    return f"{description.implementation} ({Bridge(backend).arithmetic})"


def _describe(
    config: ResolvedConfig,
    backend: Backend[Any],
    main: Loaded,
    size: PoolSize,
    scheduler: Scheduler,
    files: dict[str, bytes],
    eos: frozenset[int],
) -> CoreInfo:
    description, model = main
    quantization = description.quantization and description.quantization.name
    formats = {slot.format for slot in model.weights.slots.values()} if model.weights else set()
    rounding = backend.fast_format if backend.fast_format in formats else None
    groups = scheduler.kv_cache.footprint.groups
    num_blocks = size.num_pages // max(num_tables(groups), 1)  # of every layer
    logger.info(
        "Loaded %s (%s) on the %s backend with %d threads; the KV pool holds %d tokens.",
        config.model,
        quantization or (f"{model.dtype} as {rounding}" if rounding else model.dtype),
        backend.name,
        backend.threads,
        max(num_blocks * backend.block_size, size.max_model_len),
    )
    return CoreInfo(
        boot_id=uuid.uuid4().hex,
        model=config.model,
        fingerprint={
            "weights": model.weights_digest,
            "model_impl": _implementation(description, backend),
            "tasks": " ".join(description.supported_tasks),
            "tokenizer": xxhash.xxh3_64_hexdigest(files.get("tokenizer.json", b"")),
            "eos_token_ids": str(sorted(eos)),
            "backend": backend.name,
            "kernels": backend.kernel_version,
            "dtype": model.dtype,
            "quantization": quantization or "none",
            "rounding": rounding or "none",
            "kv_cache_dtype": backend.kv_cache_dtype,
            "tensor_parallel_size": str(config.tensor_parallel_size),
            "logprobs_mode": config.logprobs_mode,
            **overrides_fingerprint(config, files),
        },
        supported_tasks=description.supported_tasks,
        vocab_size=description.vocab_size,
        eos_token_ids=tuple(sorted(eos)),
        max_model_len=size.max_model_len,
        max_logprobs=min(config.max_logprobs, description.vocab_size),
        max_num_seqs=scheduler.seats,
        max_num_batched_tokens=scheduler.token_budget,
        block_size=backend.block_size,
        num_blocks=num_blocks,
        enable_prefix_caching=scheduler.kv_cache.caching,
        max_backlog_bytes=config.max_client_backlog_bytes,
        embedding_size=description.embedding_size,
        num_token_types=description.num_token_types,
        image_token_id=description.image_tokens.placeholder if description.image_tokens else None,
        no_images_cause=description.no_images_cause,
        image_fingerprint=model.tower.arithmetic if model.tower else "",
        max_loras=config.max_loras if model.adapters else 0,
        max_n=MAX_N,
        pools_prompt=description.pools_prompt,
        labels=description.labels,
        pad_token_id=description.pad_token_id,
    )
