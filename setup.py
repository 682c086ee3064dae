"""What pyproject.toml cannot say: the folders that install inside the package, and the kernels.

The kernels are built for every instruction set of this architecture, so a wheel runs on any of its
processors. With no working compiler they are left out, and the install can only be a client.
ENGINE_CORE_KERNELS says what to build instead: `none`, `native` for only this machine's fastest
instruction set and those that it extends, or `all`. With the last two, a missing compiler is an
error. An extension that the compiler is too old for is always just left out.
"""

import copy
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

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

# A container counts all of its host's processors, and each compiler takes hundreds of megabytes.
MOST_COMPILERS = 8


class InstructionSet(NamedTuple):
    """A set that extends another has only integer products, and takes all else from the other."""

    flags: tuple[str, ...] = ()  # after those of the set that it extends
    extends: str = ""
    sources: tuple[str, ...] = ("*.cpp",)
    instruction: str = ""  # in assembly, to try whether the compiler is new enough


AVX2 = ("-mavx2", "-mfma", "-mf16c")
ENCODED = ("extensions/module.cpp", "encoded_*.cpp")
VNNI = (*ENCODED, "formats.cpp")
PLANES = ("extensions/*.cpp", "encoded_layout.cpp")
X86 = {
    "sse2": InstructionSet(),
    "avx2": InstructionSet(AVX2),
    "avx_vnni": InstructionSet(("-mavxvnni",), "avx2", VNNI, "{vex} vpdpbusd %ymm0, %ymm1, %ymm2"),
    "avx512": InstructionSet((*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq")),
    "avx512_vnni": InstructionSet(
        ("-mavx512vnni",), "avx512", VNNI, "vpdpbusd %zmm0, %zmm1, %zmm2"
    ),
    "amx": InstructionSet(("-mamx-tile", "-mamx-int8"), "avx512_vnni", PLANES, "tilerelease"),
}
ARM = {
    "neon": InstructionSet(),
    "neon_dotprod": InstructionSet(
        ("-march=armv8.2-a+dotprod",), "neon", (*ENCODED, *PLANES), "sdot v0.4s, v1.16b, v2.16b"
    ),
    "neon_i8mm": InstructionSet(
        ("-march=armv8.2-a+dotprod+i8mm",), "neon_dotprod", PLANES, "smmla v0.4s, v1.16b, v2.16b"
    ),
}
VECTORS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})
INSTRUCTION_SETS = {"portable": InstructionSet()} | VECTORS

NO_COMPILER = "No working C++17 compiler with Python's headers was found"
PROBE = """
#include <Python.h>
#include <optional>
std::optional<int> probe() { return Py_IsInitialized(); }
"""
ASK_PROCESSOR = """
#include <cstdio>
#include "processor.h"
int main() { for_each_instruction_set([](const char* name) { std::puts(name); }); }
"""


def packages() -> list[str]:
    """A source distribution has the mounted folders, but not the links to them."""
    own = find_packages(include=["engine_core", "engine_core.*"])
    mounted = find_packages(include=[*MOUNTED, *(f"{name}.*" for name in MOUNTED)])
    return sorted({*own, *(f"engine_core.{name}" for name in mounted)})


def module_name(instruction_set: str) -> str:
    return f"engine_core.backends.cpu._{instruction_set}"


def lineage(name: str) -> list[str]:
    """The instruction sets that one extends, the plainest first, and then itself."""
    return [*lineage(INSTRUCTION_SETS[name].extends), name] if name else []


def flags_of(name: str) -> list[str]:
    return [flag for each in lineage(name) for flag in INSTRUCTION_SETS[each].flags]


def kernels(name: str) -> Extension:
    """A module of its own for each instruction set, so that no linker can mix their code."""
    own = INSTRUCTION_SETS[name]
    return Extension(
        module_name(name),
        sources=sorted({str(path) for pattern in own.sources for path in KERNELS.glob(pattern)}),
        depends=["setup.py", *sorted(map(str, KERNELS.rglob("*.h")))],
        define_macros=[
            *((f"ISA_{each.upper()}", None) for each in lineage(name)),
            *([("EXTENSION", None)] if own.extends else []),
            ("MODULE_INIT", f"PyInit__{name}"),
            ("Py_LIMITED_API", "0x030B0000"),
        ],
        extra_compile_args=FLAGS + flags_of(name),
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
        self._build_side_by_side()

    def _wanted_instruction_sets(self) -> list[str]:
        choice = os.environ.get("ENGINE_CORE_KERNELS", "")
        if choice not in ("", "none", "native", "all"):
            raise OptionError(f"ENGINE_CORE_KERNELS is {choice!r}; use none, native or all.")
        if choice == "none":
            return []
        if not self._compiles(PROBE, ["-std=c++17"]):
            if choice:
                raise PlatformError(f"{NO_COMPILER}. On Debian: apt install g++ python3-dev")
            self.warn(f"{NO_COMPILER}, so this install has no CPU kernels.")
            return []
        if choice == "native":
            return lineage(next(filter(self._compiler_knows, self._runnable_instruction_sets())))
        return list(filter(self._compiler_knows, INSTRUCTION_SETS))

    def _path(self, extension: Extension) -> Path:
        return Path(self._destination, self.get_ext_filename(extension.name))

    def _discard_if_stale(self, extension: Extension) -> None:
        module = self._path(extension)
        changed = max(os.path.getmtime(path) for path in extension.sources + extension.depends)
        if module.exists() and (self.force or module.stat().st_mtime < changed):
            module.unlink()

    def _compiles(self, code: str, flags: list[str]) -> bool:
        """Only trivial files are tried, so that a fault in the kernels still fails the install."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(code)
            try:
                objects = self.compiler.compile(
                    [str(source)], output_dir=folder, extra_postargs=flags
                )
                self.compiler.link_shared_object(objects, f"{folder}/probe.so", target_lang="c++")
            except (CCompilerError, ExecError, OSError):
                return False
        return True

    def _compiler_knows(self, name: str) -> bool:
        lines = "".join(f'asm("{INSTRUCTION_SETS[each].instruction}");' for each in lineage(name))
        code = f"void probe() {{ {lines} }}"
        if not INSTRUCTION_SETS[name].extends or self._compiles(code, flags_of(name)):
            return True
        self.warn(f"The compiler is too old for {name}, so this install goes without it.")
        return False

    def _runnable_instruction_sets(self) -> list[str]:
        """The fastest first. The kernels' own code asks the processor."""
        folder = Path(self.build_temp).resolve()  # a temporary folder may not allow programs
        folder.mkdir(parents=True, exist_ok=True)
        (source := folder / "ask.cpp").write_text(ASK_PROCESSOR)
        options = ["-std=c++17", "-I", KERNELS, source, "-o", folder / "ask"]
        subprocess.check_call([*self.compiler.compiler_cxx, *options])
        return subprocess.check_output(folder / "ask", text=True).split()

    def _build_side_by_side(self) -> None:
        """All the modules' files share one queue, so no processor waits for a module's last."""
        compile_in_turn = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            return list(compilers.map(lambda one: compile_in_turn([one], **options)[0], sources))

        def build(extension: Extension) -> None:
            apart = copy.copy(self)  # since the modules share the names of their objects
            apart.build_temp = str(Path(self.build_temp, extension.name))
            apart.build_extension(extension)

        self.compiler.compile = compile_each
        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILERS)) as compilers,
            ThreadPoolExecutor(len(INSTRUCTION_SETS)) as modules,
        ):
            list(modules.map(build, self.extensions))


setup(
    packages=packages(),
    package_dir={"engine_core": "engine_core"} | {f"engine_core.{name}": name for name in MOUNTED},
    package_data={
        "engine_core": ["py.typed"],
        "engine_core.backends.cpu": ["*.pyi"],
        "engine_core.frontend.http": ["static/*"],
    },
    include_package_data=False,
    ext_modules=[kernels(name) for name in INSTRUCTION_SETS],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
