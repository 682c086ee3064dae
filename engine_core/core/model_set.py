"""The models that a core runs: the one that serves, and a draft model or an MTP head for it.

They are opened and checked against each other here, before any weight is read.
"""

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine_core.backends.interface import Backend
from engine_core.core.sizing import wanted_context
from engine_core.models.catalog import open_draft, open_model, vet_weights
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import LoadMtp, ModelDescription
from engine_core.proto.config import EngineConfig, ResolvedConfig, resolve_defaults
from engine_core.proto.errors import ConfigError


class ModelSet(NamedTuple):
    config: ResolvedConfig
    checkpoint: Checkpoint
    main: ModelDescription
    context: int  # as wanted. A small KV pool may cap it.
    drafts: list[ModelDescription]  # none or one
    load_mtp: LoadMtp | None


def open_model_set(config: EngineConfig, backend: Backend[Any]) -> ModelSet:
    checkpoint = Checkpoint.from_config(config, partial(_vet_checkpoint, config, backend))
    main = open_model(checkpoint, config, backend)
    context = wanted_context(config, main.max_model_len)
    drafts = _open_drafts(config, backend, main, context)
    pools = "generate" not in main.supported_tasks
    resolved = resolve_defaults(config, gpu=backend.large_steps, pools=pools)
    return ModelSet(resolved, checkpoint, main, context, drafts, _choose_mtp(config, main))


def _vet_checkpoint(
    config: EngineConfig, backend: Backend[Any], checkpoint: Checkpoint, draft: bool = False
) -> None:
    """Refuses what can be refused without the weights, before they are downloaded."""
    if config.load_format != "dummy":
        vet_weights(checkpoint, config, backend)
    if not checkpoint.with_weights:
        config = replace(config, load_format="dummy", quantization=None)
    if draft:
        open_draft(checkpoint, config, backend)
    else:
        open_model(checkpoint, config, backend)
        checkpoint.text_files()


def _choose_mtp(config: EngineConfig, main: ModelDescription) -> LoadMtp | None:
    if config.speculative_method == "ngram" or config.draft_model:
        return None
    for unused, reason in (
        (not config.num_speculative_tokens, "num_speculative_tokens is 0"),
        (config.tensor_parallel_size > 1, "an MTP head cannot run with tensor_parallel_size"),
        (not main.load_mtp, f"{config.model!r} has no MTP head that can be run"),
    ):
        if unused and config.speculative_method == "mtp":
            raise ConfigError(f"speculative_method is 'mtp', but {reason}. Leave the method out.")
        if unused:
            return None
    return main.load_mtp


def _open_drafts(
    config: EngineConfig, backend: Backend[Any], main: ModelDescription, context: int
) -> list[ModelDescription]:
    if config.draft_model is None:
        return []
    for unused, reason in (
        (not config.num_speculative_tokens, "num_speculative_tokens is 0"),
        ("generate" not in main.supported_tasks, f"{config.model} generates no text"),
        (config.speculative_method != "auto", f"speculative_method is {config.speculative_method}"),
    ):
        if unused:
            raise ConfigError(f"draft_model would never be used, since {reason}.")
    own = replace(
        config,
        model=config.draft_model,
        revision=None,
        runner="generate",
        load_format="dummy" if config.load_format == "dummy" else "auto",
        tokenizer=None,
        tokenizer_revision=None,
        hf_overrides=None,
        enable_lora=False,
        tensor_parallel_size=1,
    )
    vet = partial(_vet_checkpoint, own, backend, draft=True)
    draft = open_draft(Checkpoint.from_config(own, vet), own, backend)
    if draft.vocab_size != main.vocab_size:
        raise ConfigError(
            f"draft_model has a vocabulary of {draft.vocab_size} tokens and the model one of "
            f"{main.vocab_size}. Choose a draft model with the same tokenizer."
        )
    # Past its context a native model only guesses badly, but another may have no such position.
    if draft.implementation != "native" and draft.max_model_len < context:
        raise ConfigError(
            f"draft_model has a context of {draft.max_model_len} tokens and the model one of "
            f"{context}. Lower max_model_len."
        )
    return [draft]
