"""The commands' argument parser. It reads a command line as vLLM does, with two exceptions: a flag
cannot be abbreviated, and where argparse would keep a flag's last value, this refuses the pair.

With several models, each is read as a command line of its own. Typed flags beat a model's entry in
the file of `--config`, which beats the options at the file's top.
"""

import argparse
import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from engine_core.cli.actions import JsonList, JsonObject, Switch, Value, json_or_text
from engine_core.proto import vllm_options
from engine_core.proto.errors import ConfigError
from engine_core.proto.options import unknown_choices
from engine_core.proto.vllm_options import Translation

if TYPE_CHECKING:
    from engine_core.cli.config_file import Entry, Section

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(\+?)(?:=(.*))?", re.DOTALL)
"""The name, any keys within its JSON object, a `+` that makes the value a list, and the value."""

_SWITCH_VALUES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def flag_of(name: str) -> str:
    option, dot, key = name.partition(".")
    return "--" + option.replace("_", "-") + dot + key


class Parser(argparse.ArgumentParser):
    """It reads one command line, with `read`."""

    def __init__(self, prog: str, **options: Any) -> None:
        # No abbreviations: a new flag would make an old script's ambiguous.
        super().__init__(prog, allow_abbrev=False, **options)
        self.register("action", None, Value)
        self.register("action", "json", JsonObject)
        self.register("action", "json_list", JsonList)
        self.register("action", argparse.BooleanOptionalAction, Switch)
        self.choices: dict[str, tuple[Any, ...]] = {}  # checked once vLLM's values are renamed
        self._own: set[str] | None = None  # the command's options, if it takes vLLM's as well
        # Of a command that takes several models: what each may set, and what only launched ones do.
        self.model_options: Collection[str] = ()
        self.launch_options: Collection[str] = ()
        self._place = ""  # of the model that is being read, for an error

    def add_vllm_flags(self) -> None:
        """Also take `--config` and vLLM's flags. Call it after adding the command's own."""
        self.add_argument("--config", metavar="FILE", help="a YAML file of flags, which these beat")
        self._own = {action.dest for action in self._actions}
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        for name, option in vllm_options.OPTIONS.items():
            if name in self._own:
                continue
            if option.is_switch:
                self.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, **hidden)
            elif name in ("speculative_config", "rope_scaling"):
                self.add_argument(flag_of(name), action="json", **hidden)
            elif name.endswith("_sizes") or name in ("logits_processors", "served_model_name"):
                self.add_argument(flag_of(name), action="extend", nargs="+", **hidden)
            elif name.endswith("_config") or name in vllm_options.IGNORED_OPTIONS:
                self.add_argument(flag_of(name), action="append", **hidden)
            else:
                self.add_argument(flag_of(name), type=json_or_text, **hidden)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """The command's own options, with vLLM's turned into those. If there are several models,
        `models` has such a namespace for each, with a `place` for messages."""
        typed = list(self._standard_words(words))
        entries, sections = self._read_file(typed)
        words = [*self._file_words(entries, typed), *typed]
        common = self._translate(words, typed, is_listed=bool(sections))
        options, names = common.options, common.options.get("model")
        if sections:
            if names or options.get("connect"):
                self.error(
                    f"{sections[0].place}: the file lists its models, so --model and --connect "
                    "belong in that list, and nowhere else."
                )
            options["models"] = [
                self._read_model(each, entries, typed, common) for each in sections
            ]
        elif isinstance(names, list):
            del options["model"]
            options["models"] = [argparse.Namespace(**options, model=n, place=n) for n in names]
        common.log_ignored()
        return argparse.Namespace(**options)

    def error(self, message: str) -> NoReturn:
        """Without the usage, which would fill the screen."""
        self.exit(2, f"{self.prog}: error: {self._place}{message}\nSee `{self.prog} --help`.\n")

    def _read_model(
        self, section: "Section", entries: list["Entry"], typed: list[str], common: Translation
    ) -> argparse.Namespace:
        server_wide = set(self._own or ()).difference(self.model_options, self.launch_options)
        for name, _, place in section.entries:
            if self._action(self._entry_flag(name, place)).dest in server_wide:
                self.error(f"{place}: {name} is for all models at once. Move it to the file's top.")
        own = self._file_words(section.entries, typed)
        words = [*self._file_words(entries, own + typed), *own, *typed]
        self._place = f"{section.place}: "
        result = self._translate(words, typed, is_listed=True)
        options = result.options
        has_several = isinstance(options.get("model"), list)
        if has_several or ("model" in options) == bool(options["connect"]):
            self.error("each of the models needs either one `model`, or `connect`.")
        self._place = ""
        common.ignored += [name for name in result.ignored if name not in common.ignored]
        if options["connect"]:  # the common options for launching are for the other models
            for name in self.launch_options:
                if name in common.options and options.get(name) == common.options[name]:
                    del options[name]
        return argparse.Namespace(**options, place=section.place)

    def _translate(self, words: list[str], typed: list[str], is_listed: bool) -> Translation:
        for action in self._actions:
            if isinstance(action, Value | Switch):
                action.given = None
        args, unknown = self.parse_known_args(words)
        given = vars(args)
        self._settle_model(given, typed, is_listed)
        own = given.keys() if self._own is None else self._own
        result = vllm_options.translate(given, own, flag_of)
        problems = result.refusals + unknown_choices(result.options, self.choices, flag_of)
        problems += (
            f"This command has no {flag_of(name)}." for name in result.options.keys() - own
        )
        if unknown:
            problems.append(self._describe_unknown(unknown))
        if problems:
            self.error("\n  ".join(problems))
        return result

    def _standard_words(self, words: Sequence[str]) -> Iterator[str]:
        """Spells each flag as argparse knows it. `--x.key 1` becomes `--x={"key": 1}`."""
        rest = iter(words)
        for word in rest:
            if word == "--":
                yield from (word, *rest)
                return
            match = _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word))
            if not match or not (flag := self._known_flag(match[1])):
                yield word
            elif match[2]:
                text = next(rest, None) if match[4] is None else match[4]
                if text is None or text.startswith("--"):
                    self.error(f"argument {word}: expected one argument")
                if not isinstance(self._action(flag), JsonObject) and self._is_own(flag):
                    self.error(f"argument {flag}: has no keys, but got {match[2][1:]!r}")
                value = text.split(",") if match[3] else json_or_text(text)
                for key in reversed(match[2].split(".")[1:]):
                    value = {key: value}
                yield f"{flag}={json.dumps(value)}"
            else:
                yield flag + word[len(match[1]) :] if match[4] is None else f"{flag}={match[4]}"

    def _known_flag(self, typed: str) -> str | None:
        short = vllm_options.SHORT_FLAGS.get(typed)
        flag = flag_of(short) if short else typed.replace("_", "-")
        opposite = re.sub("^--disable-", "--no-enable-", flag)
        return next(
            (each for each in (flag, opposite) if each in self._option_string_actions), None
        )

    def _action(self, flag: str) -> argparse.Action:
        return self._option_string_actions[flag]

    def _is_own(self, flag: str) -> bool:
        return self._own is None or self._action(flag).dest in self._own

    def _named(self, words: list[str]) -> set[str]:
        flags = {word.partition("=")[0] for word in words} & self._option_string_actions.keys()
        return {self._action(flag).dest for flag in flags}

    def _read_file(self, typed: list[str]) -> tuple[list["Entry"], list["Section"]]:
        if "config" not in self._named(typed):
            return [], []
        from engine_core.cli.config_file import read_config_file  # few runs need YAML

        finder = Parser(self.prog, add_help=False)
        finder.add_argument("--config")
        try:
            file = read_config_file(finder.parse_known_args(typed)[0].config)
        except ConfigError as error:
            self.error(str(error))
        if file.models and not self.model_options:
            self.error(f"{file.models[0].place}: only serve and batch take a list of models.")
        return file

    def _file_words(self, entries: list["Entry"], stronger: list[str]) -> list[str]:
        """The entries as flags, less those that the `stronger` words also have."""
        named, words = self._named(stronger), []
        for name, values, place in entries:
            if self._action(flag := self._entry_flag(name, place)).dest not in named:
                words += self._entry_words(flag, values, place)
        return words

    def _entry_flag(self, name: str, place: str) -> str:
        flag = self._known_flag(name if name.startswith("-") else f"--{name}")
        flag = flag or self._known_flag(f"-{name}")
        if flag is None or flag in ("--config", "--help", "-h"):
            self.error(f"{place}: there is no option {name!r}.{self._suggestion(name)}")
        return flag

    def _entry_words(self, flag: str, values: list[str], place: str) -> list[str]:
        action = self._action(flag)
        if not values and action.dest == "api_key":  # it may be a secret that failed to load
            self.error(f"{place}: {flag[2:]} is empty.")
        if action.nargs != 0 or not values:
            return [f"{flag}={value}" for value in values]
        if (on := _SWITCH_VALUES.get(" ".join(values).lower())) is None:
            self.error(f"{place}: {flag[2:]} must be true or false, but got {' '.join(values)!r}.")
        return [flag] if on else [each for each in action.option_strings if each != flag]

    def _settle_model(self, given: dict[str, Any], typed: list[str], is_listed: bool) -> None:
        """A positional MODEL stands for `--model`, and beats that of a file. `model` stays a list
        only if it has several. `is_listed` says that the file has a list of models."""
        if isinstance(given.get("model"), list):
            names = list(dict.fromkeys(given["model"]))
            given["model"] = names if len(names) > 1 else names[0]
        if "positional_model" not in given:
            return
        if (model := given.pop("positional_model")) is not None:
            if "model" in self._named(typed) and given["model"] != model:
                self.error(
                    f"The model is both {model!r} and {given['model']!r}. Leave one out, or to "
                    "serve several, give each with --model."
                )
            given["model"] = model
        elif not ("model" in given or given.get("connect") or is_listed):
            # The model's name would become a key or an alias, for whatever core is running.
            for flag in ("--api-key", "--served-model-name"):
                if len(given.get(self._action(flag).dest, ())) > 1 and typed.count(flag) == 1:
                    self.error(
                        f"{flag} took every word after it, and no model is left. Put the model "
                        f"first. To use the running core instead, repeat {flag} for each value."
                    )

    def _describe_unknown(self, words: list[str]) -> str:
        """It leaves out what may be the value of a misspelt flag, such as a key."""
        flags = [word.partition("=")[0] for word in words if word.startswith("-")]
        hint = self._suggestion(flags[0]) if flags else ""
        return f"unrecognized arguments: {' '.join(flags or words)}.{hint}"

    def _suggestion(self, typed: str) -> str:
        close = difflib.get_close_matches(
            flag_of(typed.lstrip("-").lower()), self._option_string_actions, n=1, cutoff=0.8
        )
        return f" Did you mean {close[0]}?" if close else ""
