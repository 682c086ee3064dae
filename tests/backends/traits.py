"""What the conformance suite must know of the backend under test."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from engine_core.backends.interface import DTYPES

FORMATS = (*DTYPES, "int8", "int12")


@dataclass(frozen=True)
class Traits:
    formats: tuple[str, ...] = FORMATS
    narrows: bool = False  # whether it rounds activations to a 16-bit matrix's or cache's type
    slow: bool = False  # as in an interpreter

    def require(self, *formats):
        for format in set(formats) - set(self.formats):
            pytest.skip(f"This backend has no {format}.")

    def slack(self, format, expected):
        """The absolute error that narrowing may add to a result."""
        if not self.narrows or format == "float32":
            return 0
        return 2 * float(ml_dtypes.finfo(DTYPES[format]).eps) * np.abs(expected).max()

    def size(self, usual, if_slow):
        return if_slow if self.slow else usual
