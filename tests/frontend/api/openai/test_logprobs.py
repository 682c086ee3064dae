"""Cases that no model produces on demand."""

import json
import math

import msgspec

from engine_core import Logprob
from engine_core.frontend.api.openai.logprobs import LogprobWriter, by_token_id
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from tests.tiny_tokenizers import byte_level

WRITER = LogprobWriter(Tokenizer(byte_level()), as_token_ids=False)


def test_minus_infinity_becomes_a_finite_floor_in_every_shape():
    scores = [{9: Logprob(-math.inf, 1, "x")}]
    shapes = WRITER.for_completion([9], scores, [0]), WRITER.for_chat([9], scores, 1)
    for shape, count in zip([*shapes, by_token_id(scores)], [2, 2, 1], strict=True):
        assert msgspec.json.encode(shape).count(b"-9999.0") == count


def test_of_two_ids_that_are_spelt_alike_the_likelier_stands():
    unlikely, likely = Logprob(-5.0, 2, ""), Logprob(-1.0, 1, "")
    for position in ({510: unlikely, 511: likely}, {511: likely, 510: unlikely}):
        written = json.loads(msgspec.json.encode(WRITER.for_completion([510], [position], [0])))
        assert (written["token_logprobs"], written["top_logprobs"]) == ([-5.0], [{"": -1.0}])
