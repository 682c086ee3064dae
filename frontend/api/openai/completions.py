"""/v1/completions. Choices are numbered prompt by prompt, n to each."""

from typing import Any

import msgspec

from engine_core.frontend.api.dialect import Echo
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.openai.generation import GenerationJob
from engine_core.frontend.api.openai.logprobs import Scores, by_token_id
from engine_core.frontend.api.openai.requests import (
    CompletionRequest,
    read_job,
    sampling_fields,
    split_prompts,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.frontend.pipeline.detokenizer import Detokenizer
from engine_core.frontend.pipeline.input_processor import PreparedRequest
from engine_core.frontend.pipeline.prompts import TokensPrompt
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.proto import checks
from engine_core.proto.validation import check_context, check_task

DEFAULT_MAX_TOKENS = 16


class CompletionJob(GenerationJob):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: ServedModel, body: Body) -> None:
        request = read_job(body, CompletionRequest)
        super().__init__(model, request)
        check_task("generate", model.info)
        sampling = sampling_fields(body, request) | {"logprobs": request.logprobs}
        self._wants_prompt_logprobs = "prompt_logprobs" in sampling
        if request.echo and request.logprobs is not None:
            top = checks.integer("logprobs", request.logprobs, 0, model.info.max_logprobs)
            sampling.setdefault("prompt_logprobs", top)
        given = split_prompts("prompt", request.prompt)
        prompts = [_read_prompt(model, request, each) for each in given]
        self.requests = model.prepare(self._id, request, prompts, sampling, DEFAULT_MAX_TOKENS)
        self._params = self.requests[0].request.sampling_params
        if "max_tokens" in sampling:  # one who asks for a length is told that it cannot be had
            longest = max(len(each.request.prompt_token_ids) for each in self.requests)
            check_context(longest, self._params.max_tokens or 0, model.info.max_model_len)
        self._tokenizer = model.tokenizer
        self._echoed = list(map(self._prompt_text, self.requests)) if request.echo else []
        self._begun: set[int] = set()
        self._offsets: dict[int, _Offsets] = {}

    def echo(self) -> Echo:
        """Each of the n choices describes its prompt."""
        text_bytes = sum(len(msgspec.json.encode(text)) for text in self._echoed)
        scores_text = bool(self._echoed) and self._params.logprobs is not None
        copies = self._wants_prompt_logprobs + scores_text
        return Echo(
            self._params.n * (super().echo().json_bytes + text_bytes), self._params.n * copies
        )

    def _choice(self, position: int, prompt: RequestOutput, completion: CompletionOutput) -> Body:
        index = position * self._params.n + completion.index
        choice: Body = {
            "index": index,
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        echoed = None
        if index not in self._begun:
            self._begun.add(index)
            if self._echoed:
                echoed = self._echoed[position]
                choice["text"] = echoed + completion.text
            if self._wants_prompt_logprobs:
                choice["prompt_logprobs"] = by_token_id(prompt.prompt_logprobs or ())
            if self._return_token_ids:
                choice["prompt_token_ids"] = prompt.prompt_token_ids
        if self._return_token_ids:
            choice["token_ids"] = completion.token_ids
        if completion.logprobs is not None:
            choice["logprobs"] = self._scores(index, prompt, completion, echoed)
        return choice

    def _scores(
        self, index: int, prompt: RequestOutput, completion: CompletionOutput, echoed: str | None
    ) -> Body:
        token_ids, prompt_ids = completion.token_ids, prompt.prompt_token_ids
        scores: Scores = completion.logprobs or []
        if index not in self._offsets:
            skip = self._params.skip_special_tokens
            self._offsets[index] = _Offsets(self._tokenizer, prompt_ids, skip, len(echoed or ""))
        offsets = self._offsets[index].of(token_ids)
        if echoed is not None:
            token_ids = prompt_ids + token_ids
            scores = [*(prompt.prompt_logprobs or [None] * len(prompt_ids)), *scores]
            offsets = _prompt_offsets(self._tokenizer, prompt_ids, echoed) + offsets
        return self._logprobs.for_completion(token_ids, scores, offsets)

    def _prompt_text(self, prepared: PreparedRequest) -> str:
        if prepared.prompt is not None or self._tokenizer is None:
            return prepared.prompt or ""
        # As the output is decoded, so that a character which it completes appears once.
        detokenizer = Detokenizer(self._tokenizer, [], self._params.skip_special_tokens)
        return "".join(map(detokenizer.push, prepared.request.prompt_token_ids))


class _Offsets:
    """Where in a choice's text each token starts."""

    def __init__(
        self, tokenizer: Tokenizer | None, context: list[int], skip_special: bool, start: int
    ) -> None:
        self.end = start
        self._detokenizer = tokenizer and Detokenizer(tokenizer, context, skip_special)

    def of(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self.end)
            self.end += len(self._detokenizer.push(token_id)) if self._detokenizer else 0
        return offsets


def _prompt_offsets(tokenizer: Tokenizer | None, token_ids: list[int], text: str) -> list[int]:
    """Special tokens may or may not be in the text, and a BOS that was added is not."""
    for skip_special in (True, False):
        counter = _Offsets(tokenizer, [], skip_special, 0)
        offsets = counter.of(token_ids)
        if counter.end >= len(text):
            break
    unwritten = max(0, counter.end - len(text))
    return [max(0, offset - unwritten) for offset in offsets]


def _read_prompt(model: ServedModel, request: CompletionRequest, given: Any) -> TokensPrompt:
    if not isinstance(given, str):
        return {"prompt_token_ids": given}
    token_ids = model.prompts.encode(given, request.add_special_tokens)
    check_context(len(token_ids), 0, model.info.max_model_len)  # before encoding the next
    return {"prompt": given, "prompt_token_ids": token_ids}
