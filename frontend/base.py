"""What the Python frontends share: getting cores, rendering chats, and letting go.

`BlockingFrontend` adds what `LLM` and `LLMEngine` share: waiting on the caller's own thread.
"""

import contextlib
import functools
import os
import select
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, Self, TypeVar

from engine_core.client.core_client import CoreClient
from engine_core.frontend.chat.conversation import Chat, Conversation, Tool, take_images
from engine_core.frontend.chat.turn import ChatModel
from engine_core.frontend.controls import BlockingControls
from engine_core.frontend.pipeline.hf_tokenizer import hf_tokenizer
from engine_core.frontend.pipeline.input_processor import PreparedRequest
from engine_core.frontend.pipeline.lora import LoRARequest, checked_lora
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.frontend.pipeline.prompts import TokensPrompt
from engine_core.frontend.telemetry.stats import PrefixCacheMetrics, StatLogger
from engine_core.frontend.telemetry.tracing import check_tracing
from engine_core.proto import checks
from engine_core.proto.config import RequestConfig, make_pool_config, make_request_config
from engine_core.proto.engine_args import EngineArgs, split_options
from engine_core.proto.errors import EngineDeadError
from engine_core.proto.messages import AdapterRef
from engine_core.proto.sampling_params import SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

PAUSED_POLL_SECONDS = 0.05


class Frontend:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        stat_logger: StatLogger | None = None,
        **options: Any,
    ) -> None:
        """Launch cores and own them. `options` are the flags of `engine-core`, as keywords."""
        config, pool, requests = split_options(model=model, **options)
        check_tracing(pool.otlp_traces_endpoint)
        self._attach(lambda: CoreClient.launch(config, pool), stat_logger, requests)

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, *, stat_logger: StatLogger | None = None
    ) -> Self:
        """Launch cores, with the keywords that `engine_args` holds."""
        return cls(**vars(engine_args), stat_logger=stat_logger)

    @classmethod
    def connect(
        cls,
        *addresses: str,
        timeout: float | None = None,
        recovery_timeout: float | None = None,
        secret_file: str | os.PathLike[str] | None = None,
        otlp_traces_endpoint: str | None = None,
        stat_logger: StatLogger | None = None,
        **request_options: Any,
    ) -> Self:
        """Attach to running cores, by default the one that `engine-core --model X` started.
        `request_options` are the fields of `RequestConfig`, such as `seed`."""
        options = make_pool_config(
            recovery_timeout=recovery_timeout,
            secret_file=secret_file,
            otlp_traces_endpoint=otlp_traces_endpoint,
        )
        requests = make_request_config(**request_options)
        return cls._over(
            lambda: CoreClient.connect(addresses, timeout, options), stat_logger, requests
        )

    @property
    def max_model_len(self) -> int:
        return self._pipeline.client.info.max_model_len

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's, in the order of its probabilities."""
        return self._pipeline.client.info.labels

    def get_tokenizer(self) -> "PreTrainedTokenizerFast | None":
        """The caller's own copy: changing it does not change how the engine reads prompts."""
        return self._callers_tokenizer if self._pipeline.tokenizer else None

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
        source = (
            self._template if chat_template is None else checks.text("chat_template", chat_template)
        )
        messages, images = take_images(messages)
        chat = Chat(
            messages=messages,
            images=images,
            tools=list(map(Tool.of, tools or ())),
            variables=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._chat_model(source, allow).prompt(chat)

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

    @functools.cached_property
    def _callers_tokenizer(self) -> "PreTrainedTokenizerFast":
        prompts = self._pipeline.prompts
        return hf_tokenizer(prompts.files, prompts.info.model)

    @classmethod
    def _over(
        cls,
        open_core: Callable[[], CoreClient],
        stat_logger: StatLogger | None,
        requests: RequestConfig | None = None,
    ) -> Self:
        frontend = cls.__new__(cls)
        frontend._attach(open_core, stat_logger, requests or RequestConfig())
        return frontend

    def _attach(
        self,
        open_core: Callable[[], CoreClient],
        stat_logger: StatLogger | None,
        requests: RequestConfig,
    ) -> None:
        self._template = requests.read_chat_template()  # before a model takes its time to load
        client = open_core()
        try:
            self._pipeline = Pipeline(client, stat_logger, requests)
        except BaseException:
            client.close()
            raise
        self._finalizer = weakref.finalize(self, self._pipeline.close)  # on collection, at exit
        prompts = self._pipeline.prompts
        self._chat_model = functools.lru_cache(8)(functools.partial(ChatModel, prompts))
        self._start()

    def _start(self) -> None:
        """Set up what a kind of frontend keeps beside its pipeline."""


class BlockingFrontend(Frontend, BlockingControls):
    """A frontend whose caller does the waiting. Threads take turns, as a socket requires."""

    def close(self) -> None:
        with self._lock:
            super().close()

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._turns = threading.Condition(self._lock)

    def _pump(self) -> None:
        """Wait for outputs, with the lock held. If a core is paused, other threads get a turn."""
        if not self._pipeline.pump(block=True):
            self._turns.wait(PAUSED_POLL_SECONDS)

    def _complete(self, start: Callable[[Pipeline], futures.Future[T]]) -> T:
        with self._lock:
            self._pipeline.client.advance()  # learn what has happened since we last looked
            future = start(self._pipeline)
        try:
            return self._await(future)
        finally:
            with self._lock, contextlib.suppress(EngineDeadError):
                if future.cancel():  # by Ctrl-C. The client must look once more, to end it.
                    self._pipeline.client.advance()

    def _await(self, future: futures.Future[T]) -> T:
        """Wait without the lock, so that other threads stream on."""
        client, sockets = self._pipeline.client, select.poll()
        while not future.done():
            with self._lock:
                stirred = client.advance()
                sockets.register(client, select.POLLIN)
            if not stirred:
                sockets.poll(10)  # briefly, since another thread may read what we are waiting for
        return future.result()

    def _adapters(self, loras: Sequence[LoRARequest | None]) -> list[AdapterRef | None]:
        """The core's reference for each LoRA request. An adapter that is not loaded yet is loaded
        once."""
        found: dict[LoRARequest | None, AdapterRef | None] = {None: None}
        for lora in loras:
            if lora is not None and checked_lora(lora) not in found:
                with self._lock:
                    loaded = self._pipeline.adapters.find(lora)
                found[lora] = self._await(loaded)
        return [found[lora] for lora in loras]

    def _follow(self, prepared: PreparedRequest) -> Iterator[Any]:
        """Run one request. Leaving early, for whatever reason, aborts it."""
        with self._lock:
            state = self._pipeline.submit(prepared)
        try:
            finished = False
            while not finished:
                with self._lock:
                    if not state.has_output:
                        self._pump()
                        continue
                    output = state.take()
                if output.error:
                    raise output.error
                finished = output.finished
                yield output
        finally:
            with self._lock:
                self._pipeline.abort(state)
