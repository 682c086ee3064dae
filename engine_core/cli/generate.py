"""`engine-core generate PROMPT`: stream one answer."""

import argparse

from engine_core.cli.answering import (
    TemplateFlags,
    add_answer_flags,
    open_llm,
    opening_messages,
    print_answer,
    sampling_params,
)
from engine_core.cli.parser import Parser, flag_of
from engine_core.proto import checks
from engine_core.proto.errors import ConfigError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    add_answer_flags(parser)


def run(args: argparse.Namespace) -> None:
    if not args.prompt:
        checks.refuse("PROMPT", "some text", args.prompt)
    for name in ("system", *TemplateFlags.__struct_fields__):
        if args.raw and getattr(args, name, None) is not None:
            raise ConfigError(f"{flag_of(name)} needs the chat template, which --raw turns off.")
    messages = [*opening_messages(args), {"role": "user", "content": args.prompt}]
    with open_llm(args) as llm:
        prompt = args.prompt if args.raw else llm.render_chat(messages)
        print_answer(llm, prompt, sampling_params(llm, args))
