"""Finds the kernels' module for this processor, among those that the install has built.

An install has a module for every instruction set, only the one for the machine that built it, or
none, if that machine had no compiler.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from engine_core.proto.errors import ConfigError

_PLAINEST_FIRST = ("portable", "neon", "avx2", "avx512")


def runnable_instruction_sets() -> tuple[str, ...]:
    """What this processor can run, the fastest first, whether or not it is built."""
    if not (built := _built()):
        raise ConfigError(
            "engine-core was installed without its CPU kernels, which need a C++17 compiler and "
            "Python's headers. To run a core here, install those (on Debian or Ubuntu: apt "
            "install g++ python3-dev), and then install engine-core again. As it is, it can use "
            "a core elsewhere, with --connect or LLM.connect."
        )
    names: tuple[str, ...] = kernel_module(built[0]).runnable_instruction_sets()
    return names


def best_instruction_set() -> str:
    runnable, built = runnable_instruction_sets(), _built()
    for name in runnable:
        if name in built:
            return name
    raise ConfigError(
        f"The CPU kernels were built only for {' and '.join(built)}, which this processor cannot "
        "run. Install engine-core again without ENGINE_CORE_KERNELS=native; in a clone, run "
        "`make install`."
    )


def kernel_module(instruction_set: str) -> ModuleType:
    return import_module(f"{__package__}._{instruction_set}")


def _built() -> list[str]:
    return [name for name in _PLAINEST_FIRST if find_spec(f"{__package__}._{name}")]
