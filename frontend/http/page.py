"""The page at `/`: the files in `static/`, joined into one document that holds no data.

Its policy lets only its own script and style run, and lets them talk only to this server.
"""

import base64
import hashlib
from importlib.resources import files
from string import Template
from typing import NamedTuple

SCRIPTS = (
    "elements.js",
    "storage.js",
    "api.js",
    "settings.js",
    "models.js",
    "conversation.js",
    "inline.js",
    "blocks.js",
    "markdown.js",
    "reply.js",
    "chat.js",
    "cores.js",
    "status.js",
)
"""They become one module, in which each uses only names from those before it."""


class Page(NamedTuple):
    document: str
    headers: dict[str, str]


def build_page() -> Page:
    style, script = _read("style.css"), "\n".join(map(_read, SCRIPTS))
    policy = (
        "default-src 'none'",
        f"script-src {_hash_source(script)}",
        f"style-src {_hash_source(style)}",
        "connect-src 'self'",
        "img-src data:",  # the icon
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # the browser then refuses to parse text as markup
    )
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "X-DNS-Prefetch-Control": "off",  # or the host of a link in a reply would be looked up
        "Cache-Control": "no-cache",
    }
    document = Template(_read("index.html")).substitute(style=style, script=script)
    return Page(document, headers)


def _read(name: str) -> str:
    return (files("engine_core.frontend.http") / "static" / name).read_text("utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
