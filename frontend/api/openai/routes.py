"""The dialect's table of routes."""

from functools import partial

from engine_core.frontend.openai import lookups
from engine_core.frontend.openai.chat import ChatJob
from engine_core.frontend.openai.completions import CompletionJob
from engine_core.frontend.openai.conversation import with_images
from engine_core.frontend.openai.envelope import error_body
from engine_core.frontend.openai.pooling import EmbeddingJob, RerankJob, ScoreJob
from engine_core.frontend.serving.dialect import Dialect

OPENAI = Dialect(
    endpoints={
        "/v1/chat/completions": partial(with_images, ChatJob),
        "/v1/completions": CompletionJob,
        "/v1/embeddings": EmbeddingJob,
        "/v1/rerank": RerankJob,
        "/v1/score": ScoreJob,
    },
    lookups={
        ("GET", "/v1/models"): lookups.list_models,
        ("GET", "/v1/models/{model:path}"): lookups.get_model,
        ("POST", "/tokenize"): partial(with_images, lookups.tokenize),
        ("POST", "/detokenize"): lookups.detokenize,
        ("GET", "/tokenizer_info"): lookups.tokenizer_info,
    },
    error_body=error_body,
)
