"""What pyproject.toml cannot say: the folders that install inside the package, and the kernels."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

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
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})


def packages() -> list[str]:
    """A source distribution has the mounted folders, but not the links to them."""
    own = find_packages(include=["engine_core", "engine_core.*"])
    mounted = find_packages(include=[*MOUNTED, *(f"{name}.*" for name in MOUNTED)])
    return sorted({*own, *(f"engine_core.{name}" for name in mounted)})


def kernels(name: str, flags: list[str]) -> Extension:
    """A module of its own for each instruction set, so that no linker can mix their code."""
    return Extension(
        f"engine_core.backends.cpu._{name}",
        sources=sorted(map(str, KERNELS.glob("*.cpp"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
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
    """Compiles a module's files side by side, and the modules in turn: they share object names."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        for extension in self.extensions:
            self.build_extension(extension)


setup(
    packages=packages(),
    package_dir={"engine_core": "engine_core"} | {f"engine_core.{name}": name for name in MOUNTED},
    package_data={
        "engine_core": ["py.typed"],
        "engine_core.backends.cpu": ["*.pyi"],
        "engine_core.frontend.http": ["static/*"],
    },
    include_package_data=False,
    ext_modules=[kernels(*each) for each in ({"portable": []} | INSTRUCTION_SETS).items()],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
