"""Joins a core to its block store, if its blocks can stand for those of another core."""

import logging
from functools import partial

from engine_core.core.model_host import ModelHost
from engine_core.kv_store.entries import Roots
from engine_core.kv_store.interface import BlockStore
from engine_core.kv_store.prefixes import PrefixesInStore
from engine_core.proto.config import EngineConfig
from engine_core.proto.messages import CoreInfo
from engine_core.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


def join_store(
    config: EngineConfig, store: BlockStore, info: CoreInfo, host: ModelHost, scheduler: Scheduler
) -> None:
    """It refuses nothing, since one flag may be given for several models."""
    if not info.enable_prefix_caching:  # an encoder
        return
    if not host.is_batch_invariant or info.fingerprint["model_impl"] != "native":
        logger.warning(
            "The block store is not used for %s. With transformers' modules, the reference backend "
            "or --no-batch-invariant, two cores do not compute the same bits.",
            info.model,
        )
        return
    logger.info("Blocks are saved to the block store %s.", store.label)
    if config.worker_extension_cls:
        logger.warning(
            "The block store is left for good at the first collective_rpc, since the extension may "
            "change the weights."
        )
    roots = partial(_roots, config, info, host)
    cache, step_times = scheduler.kv_cache, scheduler.step_times
    scheduler.store = PrefixesInStore(config, store, cache, step_times, host.copier, roots)


def _roots(config: EngineConfig, info: CoreInfo, host: ModelHost) -> Roots | None:
    if (weights := host.weights_identity()) is None:
        return None
    fingerprint = sorted(each for each in info.fingerprint.items() if each[0] != "weights")
    identity = fingerprint, weights, config.worker_extension_cls, info.block_size, host.page_layout
    return Roots.of(identity, info.image_fingerprint)
