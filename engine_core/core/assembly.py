"""From a config to a working engine: load the model, size the pool, join the parts."""

import logging
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import xxhash
from msgspec.structs import replace

from engine_core.backends.host import usable_cores
from engine_core.backends.interface import Backend
from engine_core.backends.select import create_backend
from engine_core.core.engine import EngineCore
from engine_core.core.extension import Extension
from engine_core.core.model_host import ModelHost
from engine_core.core.ranks.leader import load_on_ranks
from engine_core.core.ranks.team import Abandon
from engine_core.core.sizing import Pool, reserve_pool, wanted_context
from engine_core.core.stored_blocks import join_store
from engine_core.kv_cache.layout import num_tables
from engine_core.kv_store.select import open_store
from engine_core.models.catalog import open_draft, open_model, vet_weights
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import LoadMtp, ModelDescription
from engine_core.models.overridden_files import overridden_files, overrides_fingerprint
from engine_core.proto.config import EngineConfig, ResolvedConfig, resolve_defaults
from engine_core.proto.errors import ConfigError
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
    if (size := config.tensor_parallel_size) > 1:
        require_torch("A tensor_parallel_size above 1")
    extension, store = Extension(config.worker_extension_cls), open_store(config)
    threads = config.threads or usable_cores() // machine_shares
    config = replace(config, threads=max(1, threads // size))
    backend = create_backend(config, share.board)

    checkpoint = Checkpoint.from_config(config, partial(vet_checkpoint, config, backend))
    description = open_model(checkpoint, config, backend)
    context = wanted_context(config, description.max_model_len)
    guessers = open_guessers(config, backend, description, context)
    load_mtp = choose_mtp(config, backend, description)
    pools = "generate" not in description.supported_tasks
    files = checkpoint.text_files(pools=pools)
    files |= overridden_files(checkpoint, config)
    eos = frozenset(token for token in eos_token_ids(files) if 0 <= token < description.vocab_size)

    leading = None
    if size > 1:
        leading = load_on_ranks(config, checkpoint, description, backend, abandon, share.board)
    config = resolve_defaults(config, gpu=backend.large_steps, pools=pools)
    main = Loaded(description, leading or description.load(backend))
    drafts = [Loaded(each, each.load(backend)) for each in guessers]
    mtp = load_mtp(backend, main.model) if load_mtp else None
    models = [each.model for each in (main, *drafts)] + ([mtp] if mtp else [])
    inherited = inherited_context()
    pool = reserve_pool(
        config,
        backend,
        models,
        min(context, inherited or context),
        machine_shares * size,
        inherited=inherited is not None,
        whole_prompts=description.whole_prompts,
        whole_images=bool(description.image_tokens and description.image_tokens.see_each_other),
        free_memory=leading.free_memory if leading else None,
        allowance=share.pool_bytes,
    )

    scheduler = Scheduler(
        config,
        num_pages=pool.size.num_pages,
        footprint=pool.footprint,
        max_model_len=pool.size.max_model_len,
        eos_token_ids=eos,
        whole_prompts=description.whole_prompts,
        images=_image_terms(main),
    )
    parts = assemble_runner(config, backend, main, drafts, mtp, files, eos)
    info = _describe(config, backend, main, pool, scheduler, files, eos)
    extension.offer(model=main.model, backend=backend, config=config)
    host = ModelHost(backend, models, pool, scheduler.token_budget, extension, parts.cache_droppers)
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


def vet_checkpoint(
    config: EngineConfig, backend: Backend[Any], checkpoint: Checkpoint, draft: bool = False
) -> None:
    """Refuses what can be refused without the weights, before they are downloaded."""
    if config.load_format != "dummy":
        vet_weights(checkpoint, config, backend)
    if not checkpoint.with_weights:
        config = replace(config, load_format="dummy", quantization=None)
    if draft:
        open_draft(checkpoint, config, backend)
    else:
        open_model(checkpoint, config, backend)
        checkpoint.text_files()


def _image_terms(main: Loaded) -> ImageTerms | None:
    description, model = main
    if model.tower is None or (tokens := description.image_tokens) is None:
        return None
    return ImageTerms(model.tower.work, 2 * description.num_weights, tokens.see_each_other)


def choose_mtp(
    config: EngineConfig, backend: Backend[Any], main: ModelDescription
) -> LoadMtp | None:
    if config.speculative_method == "ngram" or config.draft_model:
        return None
    for unused, reason in (
        (not config.num_speculative_tokens, "num_speculative_tokens is 0"),
        (config.tensor_parallel_size > 1, "an MTP head cannot run with tensor_parallel_size"),
        (not main.load_mtp, f"{config.model!r} has no MTP head that can be run"),
    ):
        if unused and config.speculative_method == "mtp":
            raise ConfigError(f"speculative_method is 'mtp', but {reason}. Leave the method out.")
        if unused:
            return None
    return main.load_mtp


def open_guessers(
    config: EngineConfig, backend: Backend[Any], main: ModelDescription, context: int
) -> list[ModelDescription]:
    if config.draft_model is None:
        return []
    for unused, reason in (
        (not config.num_speculative_tokens, "num_speculative_tokens is 0"),
        ("generate" not in main.supported_tasks, f"{config.model} generates no text"),
        (config.speculative_method != "auto", f"speculative_method is {config.speculative_method}"),
    ):
        if unused:
            raise ConfigError(f"draft_model would never be used, since {reason}.")
    own = replace(config, model=config.draft_model, revision=None, runner="generate")
    own = replace(own, enable_lora=False, tensor_parallel_size=1)
    own = replace(own, load_format="dummy" if config.load_format == "dummy" else "auto")
    own = replace(own, tokenizer=None, tokenizer_revision=None, hf_overrides=None)
    vet = partial(vet_checkpoint, own, backend, draft=True)
    draft = open_draft(Checkpoint.from_config(own, vet), own, backend)
    if draft.vocab_size != main.vocab_size:
        raise ConfigError(
            f"draft_model has a vocabulary of {draft.vocab_size} tokens and the model one of "
            f"{main.vocab_size}. Choose a draft model with the same tokenizer."
        )
    # Past its context a native model only guesses badly, but another may have no such position.
    if draft.implementation != "native" and draft.max_model_len < context:
        raise ConfigError(
            f"draft_model has a context of {draft.max_model_len} tokens and the model one of "
            f"{context}. Lower max_model_len."
        )
    return [draft]


def _implementation(description: ModelDescription, backend: Backend[Any]) -> str:
    if description.implementation == "native":
        return description.implementation
    from engine_core.models.torch_bridge import Bridge  # it imports torch

    return f"{description.implementation} ({Bridge(backend).arithmetic})"


def _describe(
    config: ResolvedConfig,
    backend: Backend[Any],
    main: Loaded,
    pool: Pool,
    scheduler: Scheduler,
    files: dict[str, bytes],
    eos: frozenset[int],
) -> CoreInfo:
    description, model = main
    quantization = description.quantization and description.quantization.name
    formats = {slot.format for slot in model.weights.slots.values()} if model.weights else set()
    rounding = backend.fast_format if backend.fast_format in formats else None
    num_blocks = pool.size.num_pages // max(num_tables(pool.layout.groups), 1)  # of every layer
    logger.info(
        "Loaded %s (%s) on the %s backend with %d threads; the KV pool holds %d tokens.",
        config.model,
        quantization or (f"{model.dtype} as {rounding}" if rounding else model.dtype),
        backend.name,
        backend.threads,
        max(num_blocks * backend.block_size, pool.size.max_model_len),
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
        max_model_len=pool.size.max_model_len,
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
