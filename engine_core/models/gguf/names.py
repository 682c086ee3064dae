"""What the names of GGUF files say: the parts of a split file, and the tags that choose a file.

A tag is what follows the colon in `owner/repo:Q4_K_M`. Nothing here reads a file.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from engine_core.proto.errors import ConfigError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]{1,3})+|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# Files that go with a model: for images, and heads that guess tokens.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_MOST_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Of all parts of the file that has a part of this name."""
    if not (part := _PART.search(name)):
        return [name]
    before, after, count = name[: part.start()], name[part.end() :], part[1]
    numbers = range(1, int(count) + 1)
    return [f"{before}-{number:05}-of-{count}{after}" for number in numbers] or [name]


def choose(place: str, sizes: Mapping[str, int], tag: str | None) -> list[str]:
    """The parts of the one model that the tag means, among the files of a folder or repository."""
    files = _whole_files(sizes)
    models = [name for name in files if _is_model(name)]
    found = models if tag is None else _matching(tag, files, models)
    if len(found) == 1:
        return part_names(files[found[0]][0])
    if not models:
        others = f", only {', '.join(sorted(files)[:3])}" if files else ""
        raise ConfigError(f"{place!r} has no GGUF file of a model{others}.")
    tags = _tags(models)
    listed = sorted((sum(map(sizes.__getitem__, files[name])), name) for name in found or models)
    lines = [f"  {place}:{tags[name]}  ({size / 1e9:.2f} GB)" for size, name in listed]
    if lines[_MOST_LISTED:]:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
    count = f"{len(found)} GGUF files" if found else "no GGUF file"
    tagged = "" if tag is None else f" with the tag {tag!r}"
    raise ConfigError("\n".join([f"{place!r} has {count}{tagged}. Choose one of these:", *lines]))


def _whole_files(names: Collection[str]) -> dict[str, list[str]]:
    """The parts that are there, by the name without a part's number. Some repositories have a file
    both whole and split, and then the whole one is taken."""
    files: dict[str, list[str]] = {}
    for name in sorted(filter(is_gguf, names)):
        whole = _PART.sub("", name)
        if name == whole or whole not in names:
            files.setdefault(whole, []).append(name)
    return files


def _is_model(path: str) -> bool:
    name = PurePosixPath(path).name
    if "imatrix" in name.lower() and not _TYPE.search(name):  # with a type, it was made with one
        return False
    return not (name.startswith(".") or _COMPANION.search(name))


def _matching(tag: str, files: Collection[str], models: list[str]) -> list[str]:
    """A file's name comes first, then its type, so that Q4_K_M is not UD-Q4_K_M if both are there,
    then any whole words of its path."""
    wanted = _PART.sub("", tag).lower()
    words = re.compile(rf"(^|[-./_]){re.escape(wanted)}[-./]")
    return (
        [name for name in files if name.lower() == wanted]
        or [name for name in files if PurePosixPath(name).name.lower() == wanted]
        or [name for name in models if _type(name).lower() == wanted]
        or [name for name in models if words.search(name.lower())]
    )


def _type(path: str) -> str:
    types = [each[0] for each in _TYPE.finditer(PurePosixPath(path).name)]
    return types[-1] if types else ""


def _tags(models: list[str]) -> dict[str, str]:
    """A tag that chooses each: its type if no other has that, or else its path."""
    types = {name: _type(name).upper() for name in models}
    counts = Counter(types.values())
    return {name: kind if kind and counts[kind] == 1 else name for name, kind in types.items()}
