"""The routes that answer from the model's files: /v1/models and the tokenizer's."""

from engine_core.frontend.openai.conversation import read_chat
from engine_core.frontend.openai.requests import (
    ChatPrompt,
    DetokenizeRequest,
    TokenizeRequest,
    read_request,
)
from engine_core.frontend.serving.json_body import Body
from engine_core.frontend.serving.served_model import ServedModel
from engine_core.proto import checks


def list_models(model: ServedModel, _: Body) -> Body:
    return {"object": "list", "data": [_describe(model, name) for name in model.names]}


def get_model(model: ServedModel, body: Body) -> Body:
    return _describe(model, model.name_for(body["model"]))


def tokenize(model: ServedModel, body: Body) -> Body:
    """A text, or a conversation as /v1/chat/completions would see it."""
    request = (
        read_request(body, ChatPrompt)
        if "messages" in body
        else read_request(body, TokenizeRequest)
    )
    model.name_for(request.model)
    if isinstance(request, ChatPrompt):
        text = model.chat_style.render(read_chat(request, body))
    else:
        text = request.prompt
    tokens = model.inputs.encode(text, request.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.info.max_model_len}


def detokenize(model: ServedModel, body: Body) -> Body:
    request = read_request(body, DetokenizeRequest)
    model.name_for(request.model)
    checks.within_vocabulary("tokens", request.tokens, model.info.vocab_size)
    return {"prompt": model.inputs.require_tokenizer("tokens").decode(request.tokens)}


def tokenizer_info(model: ServedModel, _: Body) -> Body:
    always = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    template = model.chat_template
    return always | template.special_tokens | {"chat_template": template.source()}


def _describe(model: ServedModel, name: str) -> Body:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "engine-core",
        "root": model.info.model,
        "max_model_len": model.info.max_model_len,
    }
