"""What every frontend shares: getting a core, and letting go of it."""

import functools
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from engine_core.client.core_client import CoreClient
from engine_core.frontend.chat.control_tokens import ChatEncoder, ChatInputs
from engine_core.frontend.chat_template import ChatTemplate, Conversation
from engine_core.frontend.images.parts import take_images
from engine_core.frontend.pipeline import Pipeline
from engine_core.frontend.prompts import TokensPrompt
from engine_core.frontend.stats import PrefixCacheMetrics, StatLogger
from engine_core.frontend.tokenizer import Tokenizer
from engine_core.frontend.tracing import check_tracing
from engine_core.proto import checks
from engine_core.proto.config import make_pool_config, split_options
from engine_core.proto.errors import ConfigError
from engine_core.proto.sampling_params import SamplingParams


class Frontend:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        stat_logger: StatLogger | None = None,
        allowed_media_domains: Collection[str] | None = None,
        **options: Any,
    ) -> None:
        """Launch cores and own them. `options` are the flags of `engine-core`, as keywords."""
        hosts = _hosts(allowed_media_domains)
        config, own = split_options(model=model, **options)
        check_tracing(own.otlp_traces_endpoint)
        self._attach(CoreClient.launch(config, own), stat_logger, hosts)

    @classmethod
    def connect(
        cls,
        *addresses: str,
        timeout: float | None = None,
        recovery_timeout: float | None = None,
        secret_file: str | os.PathLike[str] | None = None,
        otlp_traces_endpoint: str | None = None,
        stat_logger: StatLogger | None = None,
        allowed_media_domains: Collection[str] | None = None,
    ) -> Self:
        """Attach to running cores, by default the one that `engine-core --model X` started."""
        options = make_pool_config(
            recovery_timeout=recovery_timeout,
            secret_file=secret_file,
            otlp_traces_endpoint=otlp_traces_endpoint,
        )
        hosts = _hosts(allowed_media_domains)
        return cls._over(CoreClient.connect(addresses, timeout, options), stat_logger, hosts)

    @property
    def max_model_len(self) -> int:
        return self._pipeline.client.info.max_model_len

    def get_tokenizer(self) -> Tokenizer | None:
        return self._pipeline.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request with no parameters gets: the advice in the model's generation_config."""
        return SamplingParams(**self._pipeline.inputs.model_defaults)

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        allow_control_tokens: bool = False,
    ) -> TokensPrompt:
        """A conversation as a prompt, for any method that takes one. A control token that is
        typed into a message, such as `<|im_end|>`, is text unless `allow_control_tokens`."""
        allow = checks.flag("allow_control_tokens", allow_control_tokens)
        source = None if chat_template is None else checks.text("chat_template", chat_template)
        template, encoder = self._chat_parts(source, allow)

        def render(inputs: ChatInputs) -> str:
            return template.render(
                inputs.messages,
                tools=inputs.tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=inputs.variables,
            )

        messages, images = take_images(messages)
        inputs = ChatInputs(messages, tools, chat_template_kwargs)
        text, token_ids = encoder.encode(render, inputs, self._pipeline.prompts)
        prompt: TokensPrompt = {"prompt": text, "prompt_token_ids": token_ids}
        if add_generation_prompt and not continue_final_message:
            prompt["new_turn"] = True
        if images:
            prompt["multi_modal_data"] = {"image": images}
            prompt["mm_processor_kwargs"] = mm_processor_kwargs
        return prompt

    def prefix_cache_metrics(self) -> PrefixCacheMetrics:
        """Hits and queries, in tokens, over this frontend's last 1,000 requests."""
        return self._pipeline.outputs.prefix_cache.metrics()

    def close(self) -> None:
        """Abort what is unfinished, and stop the cores that this launched."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def _over(
        cls, client: CoreClient, stat_logger: StatLogger | None, media_hosts: Collection[str] = ()
    ) -> Self:
        frontend = cls.__new__(cls)
        frontend._attach(client, stat_logger, media_hosts)
        return frontend

    def _attach(
        self, client: CoreClient, stat_logger: StatLogger | None, media_hosts: Collection[str]
    ) -> None:
        try:
            self._pipeline = Pipeline(client, stat_logger, media_hosts)
        except BaseException:
            client.close()
            raise
        self._finalizer = weakref.finalize(self, self._pipeline.close)  # on collection, at exit
        self._chat_parts = functools.lru_cache(8)(functools.partial(_chat_parts, self._pipeline))
        self._start()

    def _start(self) -> None:
        """Set up what a kind of frontend keeps beside its pipeline."""


def _chat_parts(
    pipeline: Pipeline, source: str | None, allow_control_tokens: bool
) -> tuple[ChatTemplate, ChatEncoder]:
    template = pipeline.chat_template if source is None else ChatTemplate(pipeline.files, source)
    info = pipeline.client.info
    return template, ChatEncoder(template, pipeline.files, info, allow_control_tokens)


def _hosts(domains: Any) -> tuple[str, ...]:
    listed = isinstance(domains, list | tuple | set | frozenset)
    if domains is not None and not (listed and all(isinstance(each, str) for each in domains)):
        raise ConfigError(f"allowed_media_domains must be a list of hosts, but got {domains!r}.")
    return tuple(domains or ())
