"""Words from a server or a file, made safe for a terminal, which would obey escape codes."""


def printable(text: str, limit: int = 300) -> str:
    return "".join(char if char.isprintable() else " " for char in text[:limit]).strip()
