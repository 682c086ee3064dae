"""From a config to a working engine: load the model, size the pool, join the parts."""

import logging
import uuid
from pathlib import Path

from engine_core.backends.select import create_backend
from engine_core.core.engine import EngineCore
from engine_core.core.sizing import size_pool, wanted_context
from engine_core.kv_cache.manager import KVCacheManager
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.models.loader import load_decoder
from engine_core.proto.config import EngineConfig
from engine_core.proto.messages import CoreInfo
from engine_core.proto.model_files import (
    MODEL_FILE_NAMES,
    SLOW_TOKENIZER_FILE_NAMES,
    eos_token_ids,
)
from engine_core.runner.model_runner import ModelRunner
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.policies import create_policy
from engine_core.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


def assemble_engine(config: EngineConfig) -> EngineCore:
    # Everything that can refuse the config cheaply comes before the weights.
    policy = create_policy(config)
    with_weights = config.load_format != "dummy"
    checkpoint = Checkpoint.open(config.model, config.revision, with_weights=with_weights)
    spec = read_spec(checkpoint)
    context = wanted_context(config, spec.max_model_len)
    files = read_model_files(checkpoint.folder)
    eos = frozenset(token for token in eos_token_ids(files) if 0 <= token < spec.vocab_size)

    backend = create_backend(config)
    decoder = load_decoder(checkpoint, spec, backend, config)
    num_blocks, max_model_len = size_pool(
        config, context, backend.block_size, decoder.kv_block_bytes, backend.free_memory()
    )
    decoder.reserve(num_blocks, max_model_len)

    info = CoreInfo(
        boot_id=uuid.uuid4().hex,
        model=config.model,
        fingerprint={
            "weights": decoder.weights_digest,
            "backend": backend.name,
            "kernels": backend.kernel_version,
            "dtype": decoder.dtype,
            "quantization": config.quantization or "none",
            "kv_cache_dtype": backend.kv_cache_dtype,
            "max_model_len": str(max_model_len),
        },
        supported_tasks=("generate",),
        vocab_size=spec.vocab_size,
        eos_token_ids=tuple(sorted(eos)),
        max_model_len=max_model_len,
        max_logprobs=min(config.max_logprobs, spec.vocab_size),
        max_num_seqs=min(config.max_num_seqs, config.max_num_batched_tokens),
        block_size=backend.block_size,
        num_blocks=num_blocks,
        enable_prefix_caching=config.enable_prefix_caching,
        max_backlog_bytes=config.max_client_backlog_bytes,
    )
    logger.info(
        "Loaded %s (%s) on the %s backend with %d threads; the KV pool holds %d tokens.",
        config.model,
        config.quantization or decoder.dtype,
        backend.name,
        backend.threads,
        num_blocks * backend.block_size,
    )
    scheduler = Scheduler(
        policy,
        KVCacheManager(num_blocks, backend.block_size, config.enable_prefix_caching),
        max_num_seqs=info.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        max_model_len=max_model_len,
        eos_token_ids=eos,
    )
    runner = ModelRunner(decoder, backend, Samplers(files, spec.vocab_size, eos))
    return EngineCore(info, scheduler, runner, files)


def read_model_files(folder: Path) -> dict[str, bytes]:
    slow = () if (folder / "tokenizer.json").is_file() else SLOW_TOKENIZER_FILE_NAMES
    paths = (folder / name for name in (*MODEL_FILE_NAMES, *slow))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
