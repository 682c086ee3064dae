"""How much work llguidance may do for one grammar, and plain words for when that is not enough."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLParserLimits

TOO_COSTLY = "it is too costly or too deeply nested. Simplify it."

_ABOUT_A_LIMIT = re.compile(r"TooComplex|fuel|too (big|large|many|complex)|Current row has", re.I)


def parser_limits() -> "LLParserLimits":
    from llguidance import LLParserLimits  # a core starts without it

    return LLParserLimits(
        max_items_in_row=20_000,  # an object has a way to go on for each optional property
        step_max_items=200_000,
        step_lexer_fuel=1_000_000,  # a pattern beside a maxLength can need more than the default
        verbose_errors=False,
    )


def explain(error: str) -> str:
    """llguidance names its own options and counters, which a user can neither see nor set."""
    error = error.partition("<state>")[0].strip()
    if error.startswith("NoExtension"):
        return "no text can complete it."
    return TOO_COSTLY if _ABOUT_A_LIMIT.search(error.partition("\n")[0]) else error
