"""The names that users import from `engine_core`. Importing them loads no model library."""

import os
from typing import Any, Self

from engine_core.client.core_client import CoreClient
from engine_core.client.pool import CoreStatus
from engine_core.frontend.async_llm import AsyncLLM, AsyncLLMEngine
from engine_core.frontend.llm import LLM
from engine_core.frontend.llm_engine import LLMEngine as _LLMEngine
from engine_core.frontend.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    ReplyPart,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from engine_core.frontend.pipeline.lora import LoRARequest
from engine_core.frontend.pipeline.prompts import TextPrompt, TokensPrompt
from engine_core.frontend.ray_data import BatchGenerator
from engine_core.frontend.telemetry.stats import IterationStats, PrefixCacheMetrics, StatLogger
from engine_core.proto.config import PoolConfig
from engine_core.proto.engine_args import AsyncEngineArgs, EngineArgs, split_options
from engine_core.proto.errors import (
    ConfigError,
    ContextLengthError,
    ControlError,
    ControlTimeoutError,
    EngineDeadError,
    EngineError,
    EngineUnavailableError,
    InvalidRequestError,
    RequestFailedError,
)
from engine_core.proto.messages import ControlState, EngineCoreRequest, SchedulerStats
from engine_core.proto.multimodal import Array, MultiModalFeature
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "Array",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BatchGenerator",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "ContextLengthError",
    "ControlError",
    "ControlState",
    "ControlTimeoutError",
    "CoreStatus",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineCoreRequest",
    "EngineDeadError",
    "EngineError",
    "EngineUnavailableError",
    "InvalidRequestError",
    "IterationStats",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "MultiModalFeature",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PrefixCacheMetrics",
    "ReplyPart",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SchedulerStats",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StatLogger",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


class LLMEngine(_LLMEngine):
    """Add requests, then step until they have finished."""

    # The frontend may not import the core, so the one method that needs both is added here.
    @classmethod
    def in_process(
        cls,
        model: str | os.PathLike[str],
        *,
        stat_logger: StatLogger | None = None,
        **options: Any,
    ) -> Self:
        """Run the core in this process, for debugging. The model runs only within `step`."""
        from engine_core.core.assembly import assemble_engine
        from engine_core.core.in_process import InProcessCore

        config, pool, requests = split_options(model=model, **options)
        if pool != PoolConfig():
            raise ConfigError("in_process runs one core, and takes no options for several.")
        engine = assemble_engine(config)
        return cls._over(
            lambda: CoreClient.over(lambda: InProcessCore(engine)), stat_logger, requests
        )
