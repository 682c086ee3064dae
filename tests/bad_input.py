"""Parameters that must be refused, wherever they arrive. Each row names the field at fault."""

import math

from tests.fake_core import VOCAB_SIZE

FLOATS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"]

BAD_PARAMS = [
    *(
        (name, value)
        for name in [*FLOATS, "repetition_penalty"]
        for value in (math.nan, math.inf, -math.inf, "1")
    ),
    *(
        (name, [token_id])
        for name in ("allowed_token_ids", "stop_token_ids")
        for token_id in (VOCAB_SIZE, -1, 1.5)
    ),
    ("logit_bias", {VOCAB_SIZE: 1.0}),
    ("logit_bias", {-1: 1.0}),
    ("logit_bias", {1: math.nan}),
    ("allowed_token_ids", []),
    ("temperature", -0.1),
    ("top_p", -0.1),
    ("repetition_penalty", 0),
    ("top_k", 1.5),
    ("top_k", True),
    ("n", 10**8),
    ("n", 0),
    ("logprobs", 21),
    ("prompt_logprobs", 21),
    ("max_tokens", -2),
    ("min_tokens", 17),
    ("stop", ["", 7]),
    ("stop", ["x" * 2000]),
    ("ignore_eos", "yes"),
    ("structured_outputs", {"regex": "a", "json_object": True}),
]

BAD_PROMPT_IDS = [[], [[]], [VOCAB_SIZE], [5, -1], [1.0], [2**63]]
