"""The routes that answer from the model's files: /v1/models and the tokenizer's."""

from datetime import UTC, datetime

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.dialect import Step
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.generation import with_images
from engine_core.frontend.api.openai.chat import read_chat
from engine_core.frontend.api.openai.requests import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    read_request,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.proto import checks
from engine_core.proto.messages import AdapterRef


def list_models(catalog: Catalog, _: Body) -> Body:
    data = [
        _describe(model, name, adapter)
        for model in catalog.models
        for name, adapter in (dict.fromkeys(model.names) | model.adapters).items()
    ]
    return {"object": "list", "data": data}


def get_model(catalog: Catalog, body: Body) -> Body:
    model = catalog.for_call(body["model"])
    return _describe(model, *model.choose(body["model"]))


def tokenize(model: ServedModel, body: Body) -> Step[Body]:
    """A text, or a conversation as /v1/chat/completions would see it."""
    request = (
        read_request(body, TokenizeChatRequest)
        if "messages" in body
        else read_request(body, TokenizeRequest)
    )
    model.choose(request.model)

    def listed(tokens: list[int]) -> Body:
        answer = {"tokens": tokens, "count": len(tokens), "max_model_len": model.info.max_model_len}
        if request.return_token_strs:
            tokenizer = model.prompts.require_tokenizer("prompt")
            answer["token_strs"] = list(map(tokenizer.spelling, tokens))
        return answer

    if isinstance(request, TokenizeRequest):
        reader = model.prompts.for_counting()
        return listed(reader.encode(request.prompt, request.add_special_tokens))
    return with_images(
        model,
        "messages",
        read_chat(request, body),
        lambda chat: listed(model.chat_token_ids(chat, request.cache_salt)),
    )


def detokenize(model: ServedModel, body: Body) -> Body:
    request = read_request(body, DetokenizeRequest)
    model.choose(request.model)
    checks.within_vocabulary("tokens", request.tokens, model.info.vocab_size)
    return {"prompt": model.prompts.require_tokenizer("tokens").decode(request.tokens)}


def tokenizer_info(model: ServedModel, _: Body) -> Body:
    always = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    template = model.chat.template
    return always | template.special_tokens | {"chat_template": template.source()}


def _describe(model: ServedModel, name: str, adapter: AdapterRef | None) -> Body:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "engine-core",
        "root": adapter.path if adapter else model.info.model,
        "parent": model.name if adapter else None,
        "max_model_len": model.info.max_model_len,
        "supported_tasks": model.info.supported_tasks,
        "residence": model.residence,
        "sampling_defaults": model.inputs.model_defaults,
        # Anthropic's SDK calls the same path, and reads these.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.info.max_model_len,
    }
