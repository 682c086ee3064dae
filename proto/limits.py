"""Fixed limits, each well above real use. Limits that depend on the model are in `CoreInfo`."""

MAX_MESSAGE_BYTES = 64 * 2**20
"""The largest frame that a core accepts."""

MAX_DEADLINE_MS = 1e9
MAX_JSON_DEPTH = 64
MAX_N = 1024
MAX_STOP_STRINGS = 256
MAX_BAD_WORDS = 1024
MAX_PHRASE_CHARS = 1024
"""The longest stop string, bad word, cache salt or request id."""

MAX_BAD_WORD_TOKENS = 65_536
"""Over all of a request's bad words, since each step looks at them."""

MAX_GRAMMAR_CHARS = 2**18
"""The longest schema, regex, list of choices or grammar."""

MAX_TOOLS = 1024
MAX_TOOLS_CHARS = 2**21
"""Over the schemas of all the tools that a chat may call."""

MAX_MARKER_TOKENS = 64
MAX_LEAD_CHARS = 4096

FLUSH_SECONDS = 5.0
"""A core that stops or sleeps waits at most this long for its blocks to reach their store."""
