"""/v1/embeddings, and /v1/rerank and /v1/score as vLLM has them."""

import base64
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from engine_core.frontend.api.errors import blaming
from engine_core.frontend.api.json_body import Body
from engine_core.frontend.api.openai.requests import (
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
    read_job,
    split_prompts,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import Pooled
from engine_core.frontend.pipeline.input_processor import RawRequest
from engine_core.frontend.pipeline.prompts import Prompt, text_pairs
from engine_core.proto import checks
from engine_core.proto.pooling_params import PoolingParams

MAX_CHARS = 2**24
"""Over all of a call's texts. Each repeats the prompt, and each pair the query, so a small body
could ask for gigabytes."""


class _PoolingJob:
    grammar_field: str | None = None

    def __init__(
        self,
        model: ServedModel,
        request: PoolingRequest,
        id_prefix: str,
        field: str,
        prompts: Sequence[Any],
        **params: Any,
    ) -> None:
        """`field` is the one that `prompts` came from, and is blamed for what is wrong in them."""
        name, adapter = model.choose(request.model)
        label = request.label(id_prefix)
        self._head: Body = {"id": label, "model": name}
        pooling = PoolingParams(
            use_activation=request.use_activation,
            truncate_prompt_tokens=request.truncate_prompt_tokens,
            prompt=request.prompt,
            prompt_name=request.prompt_name,
            **params,
        )
        texts = (each.get(name, "") for each in prompts for name in ("prompt", "text_pair"))
        if (size := sum(map(len, texts)) + len(prompts) * len(request.prompt or "")) > MAX_CHARS:
            wanted = f"at most {MAX_CHARS} characters, with any prompt and query for each"
            checks.refuse(field, wanted, size)
        salted: list[Prompt] = [each | {"cache_salt": request.cache_salt} for each in prompts]
        raws = [
            RawRequest(label, each, pooling, request.priority, adapter=adapter) for each in salted
        ]
        with blaming(field, ["prompt"]):
            self.requests = model.inputs.prepare_all(raws)

    def _listing(self, entries: list[Body], outputs: list[Pooled]) -> Body:
        data = [{"index": index} | entry for index, entry in enumerate(entries)]
        listing = {"object": "list", "created": int(time.time()), "data": data}
        return self._head | listing | _usage(outputs)


class EmbeddingJob(_PoolingJob):
    def __init__(self, model: ServedModel, body: Body) -> None:
        request = read_job(body, EmbeddingRequest)
        self._format = request.encoding_format
        prompts = [
            {"prompt" if isinstance(each, str) else "prompt_token_ids": each}
            for each in split_prompts("input", request.input)
        ]
        super().__init__(model, request, "embd-", "input", prompts, dimensions=request.dimensions)

    def answer(self, outputs: list[Pooled]) -> Body:
        entries = [{"object": "embedding", "embedding": self._vector(each)} for each in outputs]
        return self._listing(entries, outputs)

    def _vector(self, output: Pooled) -> object:
        if self._format == "base64":
            return base64.b64encode(output.outputs.data.astype("<f4").tobytes()).decode()
        # Here, on a thread if there are many, and so that only one is ever held as Python floats.
        return msgspec.Raw(msgspec.json.encode(output.outputs.data.tolist()))


class RerankJob(_PoolingJob):
    def __init__(self, model: ServedModel, body: Body) -> None:
        request = self._request = read_job(body, RerankRequest)
        self._texts = [each if isinstance(each, str) else each.text for each in request.documents]
        pairs = text_pairs(request.query, self._texts, ("query", "documents"))
        super().__init__(model, request, "rerank-", "documents", pairs, task="score")

    def answer(self, outputs: list[Pooled]) -> Body:
        scores = list(map(_score, outputs))
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best[: self._request.top_n or None]:
            result: Body = {"index": index, "relevance_score": scores[index]}
            if self._request.return_documents:
                result["document"] = {"text": self._texts[index]}
            results.append(result)
        return self._head | {"results": results} | _usage(outputs)


class ScoreJob(_PoolingJob):
    def __init__(self, model: ServedModel, body: Body) -> None:
        request = read_job(body, ScoreRequest)
        pairs = text_pairs(request.text_1, request.text_2, ("text_1", "text_2"))
        super().__init__(model, request, "score-", "text_2", pairs, task="score")

    def answer(self, outputs: list[Pooled]) -> Body:
        return self._listing([{"object": "score", "score": _score(o)} for o in outputs], outputs)


def _score(output: Pooled) -> float:
    return float(output.outputs.data[0])


def _usage(outputs: list[Pooled]) -> Body:
    count = sum(len(output.prompt_token_ids) for output in outputs)
    version = max(output.weights_version for output in outputs)
    return {"usage": {"prompt_tokens": count, "total_tokens": count}, "weights_version": version}
