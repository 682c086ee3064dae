"""The dialect's table of routes."""

from engine_core.frontend.api.dialect import Dialect
from engine_core.frontend.api.openai import lookups
from engine_core.frontend.api.openai.chat import create_chat_completion
from engine_core.frontend.api.openai.completions import CompletionJob
from engine_core.frontend.api.openai.generation import error_body
from engine_core.frontend.api.openai.pooling import (
    ClassifyJob,
    EmbeddingJob,
    PoolJob,
    RerankJob,
    ScoreJob,
)

_RERANK_PATHS = ("/rerank", "/v1/rerank", "/v2/rerank")
_SCORE_PATHS = ("/score", "/v1/score")

OPENAI = Dialect(
    endpoints={
        "/v1/chat/completions": create_chat_completion,
        "/v1/completions": CompletionJob,
        "/v1/embeddings": EmbeddingJob,
        "/pooling": PoolJob,
        "/classify": ClassifyJob,
        **dict.fromkeys(_RERANK_PATHS, RerankJob),
        **dict.fromkeys(_SCORE_PATHS, ScoreJob),
    },
    lookups={
        ("POST", "/tokenize"): lookups.tokenize,
        ("POST", "/detokenize"): lookups.detokenize,
        ("GET", "/tokenizer_info"): lookups.tokenizer_info,
    },
    error_body=error_body,
    listings={
        ("GET", "/v1/models"): lookups.list_models,
        ("GET", "/v1/models/{model:path}"): lookups.get_model,
    },
    pooling_tasks={
        "/v1/embeddings": ("embed",),
        "/pooling": ("embed", "classify"),
        "/classify": ("classify",),
        **dict.fromkeys(_RERANK_PATHS + _SCORE_PATHS, ("score",)),
    },
)
