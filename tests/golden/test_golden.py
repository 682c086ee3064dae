"""Every instruction set gives the recorded bits, and so does every way that numpy may compute."""

import os
import subprocess
import sys

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

from engine_core.backends.cpu.backend import KERNEL_REVISION
from engine_core.backends.cpu.instruction_sets import UNFUSED, available_instruction_sets
from tests.golden.cases import CASES, Result
from tests.golden.record import Record
from tests.processes import ROOT

SLOWEST_FIRST = [name for name in available_instruction_sets()[::-1] if name != UNFUSED]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("instruction_set", SLOWEST_FIRST)
def test_an_instruction_set_gives_the_golden_bits(instruction_set, name, tmp_path):
    assert Record().fault(name, CASES[name](instruction_set, tmp_path / "model")) is None


def test_the_golden_bits_need_neither_torch_nor_the_vector_code_of_numpy_and_libm():
    chosen_at_run_time = " ".join(each for each in __cpu_dispatch__ if __cpu_features__[each])
    plain = {"NPY_DISABLE_CPU_FEATURES": chosen_at_run_time}
    plain["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4,-AVX512F"
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tests.golden', "
    program += "run_name='__main__')"
    cases = ["rope", "elementary", "pooling", "sampling", "weights int4", "gguf K"]
    subprocess.run(
        [sys.executable, "-c", program, *cases], env=os.environ | plain, cwd=ROOT, check=True
    )


def test_bits_are_renewed_only_with_the_revision_or_the_case(tmp_path):
    path = tmp_path / "outputs.json"
    path.write_text('{"kernel_revision": 0, "cases": {"a": ["in", ["old"]]}}')
    assert "revision 0" in Record(path).fault("a", Result("in", ["old"]))
    Record(path).renew({"a": Result("in", ["new"])})
    record = Record(path)
    assert (record.revision, record.fault("a", Result("in", ["new"]))) == (KERNEL_REVISION, None)

    assert "raise KERNEL_REVISION" in record.fault("a", Result("in", ["newer"]))
    with pytest.raises(ValueError, match="since a changed"):
        record.renew({"a": Result("in", ["newer"])})
    others = {"a": Result("other", ["newer"]), "b": Result("in", ["new"])}
    assert all("new or has changed" in record.fault(*each) for each in others.items())
    record.renew(others)
    assert Record(path).results == others
