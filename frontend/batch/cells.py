"""Values that have been through a table, such as pandas' or Arrow's.

A table gives each row the fields of all, with None or NaN for those that it lacks. To hold a NaN,
a column's integers become floats.
"""

import math


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def whole_as_int(value: object) -> object:
    """A float from 2^53 up may have been rounded, so it stays one, to be refused as an integer."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value
