"""Builds x86 extensions for a processor that has only AVX2, with their instructions written out.

All else is the kernels' own source, built from setup.py's description of each module.
"""

import ctypes
import os
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import chdir
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest.mock import patch

from tests.processes import ROOT

HERE = Path(__file__).parent
KERNELS = Path("engine_core/backends/cpu/kernels")
FLAGS = ["-std=c++17", "-O0", "-w", "-Wno-psabi", "-fwrapv", "-ffp-contract=off", "-fPIC"]
FLAGS += ["-fvisibility=hidden", "-mavx2", "-mfma", "-mf16c", "-include", HERE / "avx512.h"]
FLAGS += ["-Dalways_inline="]  # inlining would take most of the time


class WrittenOut:
    def __init__(self, name, folder):
        with chdir(ROOT), patch("setuptools.setup"):
            extension = runpy.run_path("setup.py")["kernels"](name)
        kernels = shutil.copytree(ROOT / KERNELS, folder / KERNELS)
        for header in ("controls.h", "processor.h", "simd_vnni.h", "extensions/simd_amx.h"):
            shutil.copyfile(HERE / Path(header).name, kernels / header)
        wide = kernels / "simd_avx512.h"
        wide.write_text(wide.read_text().replace('asm volatile("" : "+v"(sum))', ""))
        (folder / "all.cpp").write_text(
            "".join(f'#include "{each}"\n' for each in extension.sources)
        )

        self.path = folder / f"_{name}.abi3.so"
        macros = [f"-D{key}={value or 1}" for key, value in extension.define_macros]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        files = ["-I", sysconfig.get_path("include"), "-shared", "all.cpp", "-o", self.path]
        subprocess.run([*compiler, *FLAGS, *macros, *files], cwd=folder, check=True)
        self._name, self._library = name, ctypes.CDLL(self.path)

    def control(self, name):
        """A variable of controls.h."""
        return ctypes.c_int.in_dll(self._library, name)

    def load(self):
        return module_from_spec(spec_from_file_location(f"_{self._name}", self.path))
