"""/v1/embeddings, and /pooling, /classify, /rerank and /score as vLLM has them."""

import base64
import time
from collections.abc import Sequence
from typing import Any, TypeVar, get_args

import msgspec

from engine_core.frontend.api.errors import blaming
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.openai.requests import (
    EmbeddingRequest,
    InputRequest,
    PairsRequest,
    PoolingRequest,
    PoolRequest,
    RerankRequest,
    ScoreRequest,
    Texts,
    read_job,
    split_prompts,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import ClassificationRequestOutput, Pooled
from engine_core.frontend.pipeline.input_processor import RawRequest
from engine_core.frontend.pipeline.prompts import Prompt, TextPrompt, text_pairs
from engine_core.frontend.pipeline.text_encoder import position_past
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.pooling_params import PoolingParams, PoolingTask

MAX_CHARS = 2**24
"""Over all of a call's texts. Each repeats the prompt, and each pair the query, so a small body
could ask for gigabytes."""

Pairs = TypeVar("Pairs", bound=PairsRequest)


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
        request = self._request = read_job(body, EmbeddingRequest)
        prompts = _inputs(request)
        super().__init__(model, request, "embd-", "input", prompts, dimensions=request.dimensions)

    def answer(self, outputs: list[Pooled]) -> Body:
        entries = [{"object": "embedding", "embedding": _vector(self._request, o)} for o in outputs]
        return self._listing(entries, outputs)


class PoolJob(_PoolingJob):
    """Whatever the model makes of each input: its vector, or a number for each label."""

    def __init__(self, model: ServedModel, body: Body) -> None:
        if "data" in body:
            message = "data is not supported. It is for vLLM's plugins; send texts as input."
            raise InvalidRequestError(message, "data")
        request = self._request = read_job(body, PoolRequest)
        classifies = not {"score", "classify"}.isdisjoint(model.info.supported_tasks)
        task = ("classify" if classifies else "embed") if request.task is None else request.task
        if task not in get_args(PoolingTask):
            wanted = "'embed' or 'classify', since a whole input gets one result"
            checks.refuse("task", wanted, request.task)
        params = {"task": task, "dimensions": request.dimensions}
        super().__init__(model, request, "pooling-", "input", _inputs(request), **params)

    def answer(self, outputs: list[Pooled]) -> Body:
        entries = [{"object": "pooling", "data": _vector(self._request, o)} for o in outputs]
        return self._listing(entries, outputs)


class ClassifyJob(_PoolingJob):
    def __init__(self, model: ServedModel, body: Body) -> None:
        request, self._labels = read_job(body, InputRequest), model.info.labels
        super().__init__(model, request, "classify-", "input", _inputs(request), task="classify")

    def answer(self, outputs: list[Pooled]) -> Body:
        return self._listing(list(map(self._entry, outputs)), outputs)

    def _entry(self, output: Pooled) -> Body:
        found = ClassificationRequestOutput.from_base(output, self._labels).outputs
        probs = msgspec.Raw(msgspec.json.encode(found.probs))
        return {"label": found.label, "probs": probs, "num_classes": found.num_classes}


class RerankJob(_PoolingJob):
    def __init__(self, model: ServedModel, body: Body) -> None:
        request = self._request = _instructed(model, read_job(body, RerankRequest))
        documents = [request.documents] if isinstance(request.documents, str) else request.documents
        self._texts = [each if isinstance(each, str) else each.text for each in documents]
        pairs = _pairs(model, request, request.query, self._texts, ("query", "documents"))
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
        request = _instructed(model, read_job(body, ScoreRequest))
        first = _name_used(body, "queries", "text_1", "data_1")
        second = _name_used(body, "documents", "items", "text_2", "data_2")
        pairs = _pairs(model, request, body[first], body[second], (first, second))
        super().__init__(model, request, "score-", second, pairs, task="score")

    def answer(self, outputs: list[Pooled]) -> Body:
        return self._listing([{"object": "score", "score": _score(o)} for o in outputs], outputs)


def _inputs(request: InputRequest) -> list[Body]:
    return [
        {"prompt" if isinstance(each, str) else "prompt_token_ids": each}
        for each in split_prompts("input", request.input)
    ]


def _name_used(body: Body, *names: str) -> str:
    used = [name for name in names if name in body]
    if len(used) != 1:
        found = " and ".join(used) or "none"
        message = f"A request needs exactly one of {', '.join(names)}, but has {found}."
        raise InvalidRequestError(message, (used or names)[0])
    return used[0]


def _instructed(model: ServedModel, request: Pairs) -> Pairs:
    """The request with its `instruction` as its prompt."""
    if not request.instruction:
        return request
    if request.prompt is not None or request.prompt_name is not None:
        checks.refuse("instruction", "unset beside prompt and prompt_name", request.instruction)
    if not model.prompts.templates_pairs:
        raise InvalidRequestError(
            "This model reads a query and a document in no template, so it has no place for an "
            "instruction. Send prompt to put a text before the query, or set --chat-template.",
            "instruction",
        )
    return msgspec.structs.replace(request, prompt=checks.text("instruction", request.instruction))


def _pairs(
    model: ServedModel,
    request: PairsRequest,
    queries: Texts,
    documents: Texts,
    names: tuple[str, str],
) -> list[TextPrompt]:
    queries = _shortened(model, names[0], queries, request.max_tokens_per_query)
    documents = _shortened(model, names[1], documents, request.max_tokens_per_doc)
    return text_pairs(queries, documents, names)


def _shortened(model: ServedModel, field: str, texts: Texts, most: int) -> Texts:
    """Cut each text to `most` tokens. A limit at or past the context is skipped, which saves
    tokenizing: it would change no text that can run."""
    if not 0 < most < model.info.max_model_len:
        return texts
    tokenizer = model.prompts.require_tokenizer(field)
    return [
        tokenizer.shorten(text[: position_past(tokenizer, text, most)], most)
        for text in ([texts] if isinstance(texts, str) else texts)
    ]


def _vector(request: EmbeddingRequest, output: Pooled) -> object:
    if request.encoding_format == "base64":
        return base64.b64encode(output.outputs.data.astype("<f4").tobytes()).decode()
    # Here, on a thread if there are many, and so that only one is ever held as Python floats.
    return msgspec.Raw(msgspec.json.encode(output.outputs.data.tolist()))


def _score(output: Pooled) -> float:
    return float(output.outputs.data[0])


def _usage(outputs: list[Pooled]) -> Body:
    count = sum(len(output.prompt_token_ids) for output in outputs)
    version = max(output.weights_version for output in outputs)
    return {"usage": {"prompt_tokens": count, "total_tokens": count}, "weights_version": version}
