"""What sentence-transformers does to a text before its model reads it, as the model's files say.

It puts a prompt, such as "query: ", before the text. For a model that was saved to take messages,
the prompt and the text go into the chat template instead. The core has checked these files. A pair
may also be given a template, as in vLLM.
"""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

from engine_core.frontend.pipeline.sandbox import render_template
from engine_core.frontend.pipeline.text_encoder import Encoded, Text, TextEncoder
from engine_core.frontend.pipeline.tokenizer import LiteralEncoder, Tokenizer
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import CoreInfo
from engine_core.proto.model_files import (
    chat_templates,
    read_json,
    special_tokens,
    tokenizer_settings,
    unnamed_special_tokens,
)
from engine_core.proto.pooling_params import PoolingParams


class PoolingTexts:
    def __init__(
        self, info: CoreInfo, files: dict[str, bytes], tokenizer: Tokenizer, template: str | None
    ) -> None:
        """`template` is for pairs, in place of the model's own."""
        # vLLM reads none of the library's files, and its users write out the prompt themselves.
        as_in_vllm = read_json(files, "config.json").get("classifier_from_token") is not None
        saved = {} if as_in_vllm else read_json(files, "config_sentence_transformers.json")
        self._prompts: dict[str, str | None] = saved.get("prompts") or {}
        self._default_name: str | None = saved.get("default_prompt_name")
        self._tokenizer = tokenizer

        module = {} if as_in_vllm else read_json(files, "sentence_bert_config.json")
        self._message = (module.get("modality_config") or {}).get("message") or {}
        self._template = chat_templates(files).get("default", "") if self._message else None
        self.pair_template = self._template if template is None else template
        self._special_tokens = special_tokens(files)
        self._variables = (module.get("processing_kwargs") or {}).get("chat_template") or {}
        self._skips_prompt = not info.pools_prompt and not self._message

        settings = tokenizer_settings(files)
        kind = settings.get("tokenizer_class")
        self._class_names_tokens = kind not in ("TokenizersBackend", "PreTrainedTokenizerFast")
        self._named_tokens = [*self._special_tokens.values(), *unnamed_special_tokens(files)]
        self.keeps_end = settings.get("truncation_side") == "left"
        self.encoder = TextEncoder(tokenizer, keeps_end=self.keeps_end)
        # A tokenizer numbers the texts of a pair even for a model that was never shown that.
        inputs = settings.get("model_input_names")
        typed = kind != "TokenizersBackend" if inputs is None else "token_type_ids" in inputs
        self.has_token_types = typed and info.num_token_types > 1

        # The texts of one call share their prompt.
        self._closing = functools.lru_cache(8)(self._find_closing)
        self._controls = functools.lru_cache(8)(functools.partial(_Controls, tokenizer))
        self._prompt_length = functools.lru_cache(8)(self._find_prompt_length)

    def prompt(self, params: PoolingParams) -> str:
        if params.prompt is not None:
            return params.prompt
        if params.prompt_name is not None and params.prompt_name not in self._prompts:
            names = ", ".join(map(repr, self._prompts)) or "it has none, so give prompt instead"
            checks.refuse(
                "prompt_name", f"one of the model's prompts ({names})", params.prompt_name
            )
        return self._prompts.get(params.prompt_name or self._default_name or "") or ""

    def dress(self, text: Text, prompt: str, template: str | None = None) -> Text:
        """The text as the model is to read it. `template` is a request's own, for a pair."""
        if text.second is None and template:
            checks.refuse("chat_template", "unset unless a query and a document are read", template)
        template = self._template if text.second is None else template or self.pair_template
        if template is None:
            return text._replace(first=prompt + text.first) if prompt else text
        closing = self._closing(template, prompt, text.second is not None)
        render, token_ids = functools.partial(self._render, template), None
        if text.second is not None:
            token_ids = self._controls(template).encode(render, prompt, text.first, text.second)
        written = render(prompt, text.first, text.second) if token_ids is None else ""
        return Text(written, None, text.most_tokens, closing, token_ids)

    def tokens_to_skip(self, prompt: str, encoded: Encoded) -> int:
        """How many of a text's first tokens are its prompt's, for a model that leaves those out."""
        if not prompt or not self._skips_prompt:
            return 0
        if (length := self._prompt_length(prompt)) >= len(encoded.token_ids):
            raise InvalidRequestError(
                f"This model leaves the {length} tokens of its prompt out of a vector, and no "
                "token follows them. Send a longer text, or let more of it be kept.",
                "prompt",
            )
        return length

    def _find_prompt_length(self, prompt: str) -> int:
        """The library counts the prompt alone, less a last token that it knows as special."""
        ids = self._tokenizer.encode(prompt)
        named = self._tokenizer.decode(ids[-1:]) in self._named_tokens
        added = ids[-1:] != self._tokenizer.encode(prompt, add_special_tokens=False)[-1:]
        return len(ids) - (named or (added and self._class_names_tokens))

    def _find_closing(self, template: str, prompt: str, paired: bool) -> list[int]:
        """The tokens that the template puts after any text."""
        first, second = (
            self._tokenizer.encode(self._render(template, prompt, *[each] * (1 + paired)), False)
            for each in ("0", "1 2 3 4")
        )
        for count, (a, b) in enumerate(zip(reversed(first), reversed(second), strict=False)):
            if a != b:
                return first[len(first) - count :]
        roles = "'query' and 'document'" if paired else "'user'"
        message = f"This model reads texts in its chat template, which leaves out those of {roles}."
        raise InvalidRequestError(message, "model")

    def _render(self, template: str, prompt: str, first: str, second: str | None = None) -> str:
        turns = {"system": prompt} if prompt else {}
        turns |= {"user": first} if second is None else {"query": first, "document": second}
        flat = self._message.get("format", "flat") == "flat"
        messages: list[dict[str, Any]] = [
            {"role": role, "content": text if flat else [{"type": "text", "text": text}]}
            for role, text in turns.items()
        ]
        variables: dict[str, Any] = self._special_tokens | self._variables
        try:
            return render_template(template, messages, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            message = f"This model reads texts in its chat template, which failed: {error}"
            raise InvalidRequestError(message, "prompt") from None


class _Controls:
    """Keeps a document from ending its turn and giving the model's verdict itself: only the
    template writes the special tokens, and the other added tokens that are in it."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            text: token_id
            for token_id, text in tokenizer.added_tokens.items()
            if text.strip() and (token_id in tokenizer.special_ids or text in template)
        }
        longest_first = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._pattern = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        # Digits pass through whatever a template does to a text.
        self._secret = f"{secrets.randbits(64):020}"
        self._stand_in = re.compile(rf"{self._secret}(\d+)\.")

    def encode(self, render: Callable[..., str], *texts: str) -> list[int] | None:
        """The ids of what is rendered, or None if no text spells a control token."""
        if not any(map(self._pattern.search, texts)):
            return None
        marked = render(*(self._pattern.sub(self._hide, each) for each in texts))
        return self._literal.encode(
            self._ids[piece] if index % 2 else self._stand_in.sub(self._show, piece)
            for index, piece in enumerate(self._pattern.split(marked))
        )

    def _hide(self, token: re.Match[str]) -> str:
        return f"{self._secret}{self._ids[token[0]]}."

    def _show(self, stand_in: re.Match[str]) -> str:
        return self._tokenizer.added_tokens[int(stand_in[1])]

    @functools.cached_property
    def _literal(self) -> LiteralEncoder:
        return self._tokenizer.literal_encoder(self._ids.values())
