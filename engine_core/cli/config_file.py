"""Reads `--config FILE`: a YAML mapping from the names of flags to their values. Its key
`models` may hold a list of such mappings, one for each model.

A value keeps the text that was typed, and the flag's own parser reads it. YAML's guesses would
turn the key 0123 into 83, and the name 1.10 into 1.1.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from engine_core.proto.errors import ConfigError

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """It reads 1e6 as a number, as JSON does. PyYAML would need 1.0e+6."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class Entry(NamedTuple):
    name: str
    values: list[str]  # one for each item of a list; a mapping is one, as JSON
    place: str  # the file and the line, for a message


class Section(NamedTuple):
    """The options of one model."""

    entries: list[Entry]
    place: str


class ConfigFile(NamedTuple):
    entries: list[Entry]
    models: list[Section]


def read_config_file(path: str) -> ConfigFile:
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None:  # it may have been meant to hold the key
            raise ConfigError(f"--config {path} is empty.")
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"--config {path} must have lines such as `max-model-len: 8192`.")
        return _read(loader, root, path)
    except ConfigError:
        raise
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"is not valid YAML: on line {line}, {error.problem}"
    except yaml.reader.ReaderError as error:
        problem = f"is not UTF-8 text (see byte {error.position}). Save it as UTF-8"
    except (RuntimeError, TypeError, ValueError) as error:
        problem = f"cannot be read: {error}"
    raise ConfigError(f"--config {path} {problem}.")


def _read(loader: yaml.SafeLoader, root: yaml.MappingNode, path: str) -> ConfigFile:
    def place(node: yaml.Node) -> str:
        return f"{path}, line {node.start_mark.line + 1}"

    def entry(key: yaml.Node, value: yaml.Node) -> Entry:
        return Entry(str(key.value), _values(loader, value), place(key))

    def section(node: yaml.Node) -> Section:
        if isinstance(node, yaml.MappingNode):
            return Section([entry(*pair) for pair in _pairs(node)], place(node))
        return Section([Entry("model", _values(loader, node), place(node))], place(node))

    file = ConfigFile([], [])
    for key, value in _pairs(root):
        if key.value != "models":
            file.entries.append(entry(key, value))
        elif isinstance(value, yaml.SequenceNode) and value.value:
            file.models.extend(map(section, value.value))
        else:
            raise ConfigError(
                f"{place(key)}: models must be a list, of items like `- model: NAME`."
            )
    return file


def _pairs(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """With those that `<<` merges in. PyYAML's own merging would hide a key that is given twice."""
    pairs = [(key, value) for key, value in node.value if key.tag != _MERGE]
    for merged in (value for key, value in node.value if key.tag == _MERGE):
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            if not isinstance(source, yaml.MappingNode):
                raise ValueError(f"on line {source.start_mark.line + 1}, << needs a mapping")
            taken = [key.value for key, _ in pairs]
            pairs += [pair for pair in _pairs(source) if pair[0].value not in taken]
    return pairs


def _values(loader: yaml.SafeLoader, node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [text for item in node.value for text in _values(loader, item)]
    if isinstance(node, yaml.MappingNode):
        return [json.dumps(loader.construct_mapping(node, deep=True), default=str)]
    # JSON escapes an emoji as two surrogates, which PyYAML leaves apart.
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    return [] if node.tag == _NULL else [text]
