"""Finds the fastest kernels that this processor runs rightly, among those that the install built.

An install has a module for every instruction set, only those for the machine that built it, or
none, if that machine had no compiler. Every instruction set but one gives the same bits.
"""

from __future__ import annotations

import logging
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import Kernels

logger = logging.getLogger(__name__)

VARIABLE = "ENGINE_CORE_INSTRUCTION_SET"

UNFUSED = "sse2"
"""The portable kernels without fused multiply-adds, for x86 processors that have none."""

_PLAINEST_FIRST = ("portable", UNFUSED, "neon", "avx2", "avx512")
# An extension's module has only integer products, and takes all else from the set that it extends.
_EXTENDS = {
    "avx_vnni": "avx2",
    "avx512_vnni": "avx512",
    "amx": "avx512_vnni",
    "neon_dotprod": "neon",
    "neon_i8mm": "neon_dotprod",
}
# Their integer products have passed the tests on real hardware. The others check themselves.
_PROVEN = ("portable", UNFUSED, "avx2")


def lineage(instruction_set: str) -> tuple[str, ...]:
    """The sets that it extends, the plainest first, and then itself."""
    lesser = _EXTENDS.get(instruction_set)
    return (*lineage(lesser), instruction_set) if lesser else (instruction_set,)


def runnable_instruction_sets() -> tuple[str, ...]:
    """What this processor can run, the fastest first, whether or not it is built."""
    if not (built := _built()):
        raise ConfigError(_why_none_is_built())
    return tuple(kernel_module(built[0]).runnable_instruction_sets())


def available_instruction_sets() -> tuple[str, ...]:
    """Those that are runnable and built, the fastest first."""
    return tuple(name for name in runnable_instruction_sets() if all(map(_is_built, lineage(name))))


def best_instruction_set() -> str:
    if not (available := available_instruction_sets()):
        raise ConfigError(
            f"The CPU kernels were built only for {' and '.join(_built())}, which this processor "
            "cannot run. Install engine-core again without ENGINE_CORE_KERNELS=native; in a clone, "
            "run `make install`."
        )
    if named := os.environ.get(VARIABLE):
        if named not in available:
            raise ConfigError(
                f"{VARIABLE} is {named!r}, but this processor and this install have only "
                f"{', '.join(available)}. Name one of those, or leave it out."
            )
        if fault := _fault(named):
            raise ConfigError(f"{VARIABLE} is {named!r}, but {fault}. Name another.")
        return named
    for name in available:
        if not (fault := _fault(name)):
            return name
        logger.warning("The %s kernels are passed over, since %s.", name, fault)
    raise ConfigError(
        f"No CPU kernels of this install work here. For {available[-1]}, {fault}. Install "
        "engine-core again without ENGINE_CORE_KERNELS=native; in a clone, run `make install`."
    )


def kernel_module(instruction_set: str) -> ModuleType:
    """The one with all the kernels: for an extension, that of the plainest set in its lineage."""
    return _module(lineage(instruction_set)[0])


def new_kernels(instruction_set: str, threads: int) -> Kernels:
    extensions = tuple(_module(name).EXTENSION for name in lineage(instruction_set)[1:])
    kernels: Kernels = kernel_module(instruction_set).Kernels(threads, extensions)
    return kernels


@cache
def _fault(instruction_set: str) -> str | None:
    """Why it cannot be used, as a clause; or None."""
    if instruction_set in _PROVEN:
        return None
    from engine_core.backends.cpu.self_check import wrong_formats

    try:
        kernels = new_kernels(instruction_set, 1)
    except OSError as error:
        return f"the operating system refused their use ({error.strerror})"
    if wrong := wrong_formats(kernels):
        return f"their products in {', '.join(wrong)} differ from those of the portable kernels"
    return None


def _module(name: str) -> ModuleType:
    try:
        return import_module(f"{__package__}._{name}")
    except ImportError as error:
        raise ConfigError(
            f"The {name} kernels cannot be loaded: {error}. They need C and C++ libraries as new "
            "as their compiler's. Update those (in a conda environment, its own libstdcxx), or "
            "install engine-core again from source on this machine."
        ) from None


def _is_built(name: str) -> bool:
    return bool(find_spec(f"{__package__}._{name}"))


def _built() -> list[str]:
    return list(filter(_is_built, _PLAINEST_FIRST))


def _why_none_is_built() -> str:
    needs = (
        "need a C++17 compiler and Python's headers (on Debian or Ubuntu: apt install g++ "
        "python3-dev)"
    )
    # Python that starts in a clone imports it, even if a whole engine-core is installed.
    if ((root := Path(__file__).parents[3]) / "setup.py").exists():
        return (
            f"engine-core was imported from the clone in {root}, where no CPU kernels are built. "
            "To use a copy that pip installed, start Python in another folder. Otherwise run "
            f"`make install-light` and use .venv/bin/python. The kernels {needs}."
        )
    return (
        f"engine-core was installed without its CPU kernels, which {needs}. To run a core here, "
        "install those, and then install engine-core again. As it is, it can use a core "
        "elsewhere, with --connect or LLM.connect."
    )
