"""Reads `--config FILE`: a YAML mapping from the names of flags to their values.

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


class _Loader(yaml.SafeLoader):
    """It reads 1e6 as a number, as JSON does. PyYAML would need 1.0e+6."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class Entry(NamedTuple):
    name: str
    values: list[str]  # one for each item of a list; a mapping is one, as JSON
    place: str  # the file and the line, for a message


def read_config_file(path: str) -> list[Entry]:
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None:  # it may have been meant to hold the key
            raise ConfigError(f"--config {path} is empty.")
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"--config {path} must have lines such as `max-model-len: 8192`.")
        return [
            Entry(str(key.value), _values(loader, value), f"{path}, line {key.start_mark.line + 1}")
            for key, value in root.value
        ]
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


def _values(loader: yaml.SafeLoader, node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [text for item in node.value for text in _values(loader, item)]
    if isinstance(node, yaml.MappingNode):
        return [json.dumps(loader.construct_mapping(node, deep=True), default=str)]
    return [] if node.tag == _NULL else [node.value]
