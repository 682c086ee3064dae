"""Compares two or more *sides*, such as two engines, on a machine whose speed drifts.

In a *round* the sides run back to back, and each round reverses the order of the one before. A
ratio is taken within each round, and the median of those ratios is reported.
"""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Side = TypeVar("Side")
Result = TypeVar("Result")


def alternate(
    sides: Iterable[Side], rounds: int, measure: Callable[[Side, int], Result]
) -> dict[Side, list[Result]]:
    """Call `measure(side, round_number)`, and return each side's results in order of round."""
    results: dict[Side, list[Result]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in in_turn(results, number):
            results[side].append(measure(side, number))
    return results


def in_turn(sides: Iterable[Side], round_number: int) -> list[Side]:
    return list(sides)[:: -1 if round_number % 2 else 1]


def median_ratio(over: Iterable[float], under: Iterable[float]) -> tuple[float, list[float]]:
    """The median of the rounds' ratios, and those ratios."""
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    return statistics.median(ratios), ratios


def seconds(work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started
