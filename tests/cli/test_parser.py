import argparse
from importlib import import_module

import pytest

from engine_core.cli.main import COMMANDS, main
from engine_core.cli.parser import Parser


def parser_of(command):
    parser = Parser(command, exit_on_error=False)
    import_module(f"engine_core.cli.{command}").add_arguments(parser)
    return parser


@pytest.mark.parametrize("command", ["core", *COMMANDS])
def test_every_flag_keeps_both_of_two_values_or_refuses_them(command):
    required = {"generate": ["hello"], "batch": ["-i", "1", "-o", "1"]}.get(command, [])
    actions = [each for each in parser_of(command)._actions if each.option_strings]
    actions = [each for each in actions if each.help != argparse.SUPPRESS]
    assert len(actions) > 3
    for action in actions:
        if action.nargs != 0:
            first, second = ('{"a": 1}', '{"a": 2}') if action.metavar == "JSON" else ("1", "2")
            words = [action.option_strings[0], first, f"{action.option_strings[-1]}={second}"]
        elif isinstance(action, argparse.BooleanOptionalAction):
            words = action.option_strings
        else:
            continue
        try:
            kept = getattr(parser_of(command).parse_args([*required, *words]), action.dest)
        except argparse.ArgumentError as error:
            assert action.option_strings[-1] in str(error) and "Leave one out" in str(error)
        else:
            assert isinstance(kept, list) and len(kept) == 2, words


def test_the_same_value_twice_is_that_value():
    words = ["--model", "a", "--enable-lora", "--threads=01", "--model=a", "--threads", "1"]
    args = parser_of("core").parse_args([*words, "--enable-lora"])
    assert (args.model, args.threads, args.enable_lora) == ("a", 1, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--model a --model b", "--model: takes one value, but got both 'a' and 'b'"),
        ("bench --api-key hush1 --api-key hush2", "--api-key: takes one value, but got two values"),
    ],
)
def test_the_command_names_both_values_unless_they_are_secret(monkeypatch, capsys, words, cause):
    monkeypatch.setattr("sys.argv", ["engine-core", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    said = capsys.readouterr().err
    assert cause in said and "hush" not in said
