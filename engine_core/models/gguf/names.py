"""What the names of GGUF files say: the parts of a split file, and the tags that choose a file."""

import re

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Of all parts of the file that has a part of this name."""
    if not (part := _PART.search(name)):
        return [name]
    before, after, count = name[: part.start()], name[part.end() :], part[1]
    return [f"{before}-{number:05}-of-{count}{after}" for number in range(1, int(count) + 1)]
