"""What a request wants in place of tokens: a vector, a score or labels for its whole prompt."""

from typing import Any, Literal, get_args

import msgspec

from engine_core.proto import checks

PoolingTask = Literal["embed", "score", "classify"]


class PoolingParams(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Fields have vLLM's and sentence-transformers' names; docs/embeddings.md describes each."""

    task: PoolingTask = "embed"
    dimensions: int | None = None  # an embedding is cut to this many before it is normalized
    use_activation: bool | None = None  # normalize, or make probabilities; None follows the model
    truncate_prompt_tokens: int | None = None  # -1 for the model's limit; a frontend does it
    prompt: str | None = None  # a frontend puts it before each text; "" for not even the default
    prompt_name: str | None = None  # or one of the model's own prompts
    chat_template: str | None = None  # a frontend writes each pair into it
    skip_tokens: int = 0  # the first tokens, which the model reads and pooling leaves out

    def __post_init__(self) -> None:
        if self.task not in get_args(PoolingTask):
            checks.refuse("task", " or ".join(map(repr, get_args(PoolingTask))), self.task)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
            if self.task != "embed":
                checks.refuse("dimensions", "unset unless the task is to embed", self.dimensions)
        if self.use_activation is not None:
            checks.flag("use_activation", self.use_activation)
        if (kept := self.truncate_prompt_tokens) is not None:
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", kept, -1)
            if kept == 0:
                checks.refuse("truncate_prompt_tokens", "positive, or -1 for the most", kept)
        if self.prompt is not None:
            checks.text("prompt", self.prompt)
        if self.chat_template is not None:
            checks.text("chat_template", self.chat_template)
        if self.prompt_name is not None:
            checks.phrase("prompt_name", self.prompt_name)
            if self.prompt is not None:
                checks.refuse("prompt_name", "unset when prompt is set", self.prompt_name)
        self.skip_tokens = checks.integer("skip_tokens", self.skip_tokens, 0)

    def check_no_text(self, wanted: str) -> None:
        """Refuse the fields that say how a text is written out, where there are only tokens."""
        for name in ("prompt", "prompt_name", "chat_template"):
            if value := getattr(self, name):
                checks.refuse(name, wanted, value)

    def clone(self, **changes: Any) -> "PoolingParams":
        """A checked copy."""
        return msgspec.structs.replace(self, **changes)
