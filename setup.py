"""What pyproject.toml cannot say: the folders that install inside the package, and the kernels.

The kernels are built for every instruction set of this architecture, so a wheel runs on any of its
processors. With no working compiler they are left out, and the install can only be a client.
ENGINE_CORE_KERNELS says what to build instead: `none`, `native` for only this machine's fastest
instruction set, or `all`. With the last two, a missing compiler is an error.
"""

import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, OptionError, PlatformError

# A top-level `proto` would collide with proto-plus, so only `engine_core` is installed.
MOUNTED = ("client", "frontend", "proto")

KERNELS = Path("engine_core/backends/cpu/kernels")

# Contraction would let the compiler round one expression differently in two places.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-pthread", "-Wall", "-Wextra"]
# GCC 12 may rewrite an index as an offset from null, take that for a fault, and drop the stores.
FLAGS += ["-fno-delete-null-pointer-checks"]
# Or a loop's speed would vary, by up to 5%, with the length of the code before it.
FLAGS += ["-falign-loops=64"]
if os.environ.get("ENGINE_CORE_WERROR") == "1":
    FLAGS.append("-Werror")

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86 = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq"]}
ARM = {"neon": []}
VECTORS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})
INSTRUCTION_SETS = {"portable": []} | VECTORS  # the slowest first

NO_COMPILER = "No working C++17 compiler with Python's headers was found"
PROBE = """
#include <Python.h>
#include <optional>
std::optional<int> probe() { return Py_IsInitialized(); }
"""


def packages() -> list[str]:
    """A source distribution has the mounted folders, but not the links to them."""
    own = find_packages(include=["engine_core", "engine_core.*"])
    mounted = find_packages(include=[*MOUNTED, *(f"{name}.*" for name in MOUNTED)])
    return sorted({*own, *(f"engine_core.{name}" for name in mounted)})


def module_name(instruction_set: str) -> str:
    return f"engine_core.backends.cpu._{instruction_set}"


def kernels(name: str, flags: list[str]) -> Extension:
    """A module of its own for each instruction set, so that no linker can mix their code."""
    return Extension(
        module_name(name),
        sources=sorted(map(str, KERNELS.glob("*.cpp"))),
        depends=["setup.py", *sorted(map(str, KERNELS.glob("*.h")))],
        define_macros=[
            (f"ISA_{name.upper()}", None),
            ("MODULE_INIT", f"PyInit__{name}"),
            ("Py_LIMITED_API", "0x030B0000"),
        ],
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread"],
        py_limited_api=True,
    )


class BuildKernels(build_ext):
    """Builds the modules that are wanted, and that are missing or older than their sources."""

    def run(self) -> None:
        # An editable install keeps its modules beside the source, and a wheel's wait in build/.
        self._destination = "." if self.inplace else self.build_lib
        super().run()

    def build_extensions(self) -> None:
        for extension in self.extensions:
            self._discard_if_stale(extension)
        wanted = {module_name(name) for name in self._wanted_instruction_sets()}
        self.extensions = [
            each
            for each in self.extensions
            if each.name in wanted and not self._path(each).exists()
        ]
        self._compile_side_by_side()
        for extension in self.extensions:  # in turn, since they share the names of their objects
            self.build_extension(extension)

    def _wanted_instruction_sets(self) -> list[str]:
        choice = os.environ.get("ENGINE_CORE_KERNELS", "")
        if choice not in ("", "none", "native", "all"):
            raise OptionError(f"ENGINE_CORE_KERNELS is {choice!r}; use none, native or all.")
        if choice == "none":
            return []
        if not self._compiler_works():
            if choice:
                raise PlatformError(f"{NO_COMPILER}. On Debian: apt install g++ python3-dev")
            self.warn(f"{NO_COMPILER}, so this install has no CPU kernels.")
            return []
        return [self._native_instruction_set()] if choice == "native" else list(INSTRUCTION_SETS)

    def _path(self, extension: Extension) -> Path:
        return Path(self._destination, self.get_ext_filename(extension.name))

    def _discard_if_stale(self, extension: Extension) -> None:
        module = self._path(extension)
        changed = max(os.path.getmtime(path) for path in extension.sources + extension.depends)
        if module.exists() and (self.force or module.stat().st_mtime < changed):
            module.unlink()

    def _compiler_works(self) -> bool:
        """It tries a trivial file, so that a fault in the kernels still fails the install."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(PROBE)
            try:
                objects = self.compiler.compile(
                    [str(source)], output_dir=folder, extra_postargs=["-std=c++17"]
                )
                self.compiler.link_shared_object(objects, f"{folder}/probe.so", target_lang="c++")
            except (CCompilerError, ExecError, OSError):
                return False
        return True

    def _native_instruction_set(self) -> str:
        """The compiler asks the processor, and defines a macro such as __AVX2__ for each flag."""
        macros = []
        if VECTORS is X86:
            ask = [*self.compiler.compiler_so_cxx, "-march=native", "-dM", "-E", "-xc++", "-"]
            macros = subprocess.check_output(ask, input="", text=True).split()
        return next(
            name
            for name, flags in reversed(INSTRUCTION_SETS.items())
            if all(f"__{flag.removeprefix('-m').upper()}__" in macros for flag in flags)
        )

    def _compile_side_by_side(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_each


setup(
    packages=packages(),
    package_dir={"engine_core": "engine_core"} | {f"engine_core.{name}": name for name in MOUNTED},
    package_data={
        "engine_core": ["py.typed"],
        "engine_core.backends.cpu": ["*.pyi"],
        "engine_core.frontend.http": ["static/*"],
    },
    include_package_data=False,
    ext_modules=[kernels(*each) for each in INSTRUCTION_SETS.items()],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
