"""Every instruction set gives the same integer products, and the core takes the best that does.

The x86 extensions also run with their instructions written out, so any processor with AVX2 tests
their loops. They then extend the AVX2 kernels.
"""

import logging
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from engine_core import ConfigError
from engine_core.backends.cpu import instruction_sets, self_check
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.instruction_sets import (
    UNFUSED,
    VARIABLE,
    available_instruction_sets,
    best_instruction_set,
    lineage,
    new_kernels,
    runnable_instruction_sets,
)
from engine_core.backends.interface import Encoding, ExpertsShape, LowRank, MatrixShape, Part
from engine_core.backends.interface.encodings import Q4_0, Q4_K, Q5_K, Q6_K, Q8_0
from tests.backends.encoded import ENCODINGS, random_rows
from tests.backends.operations import assert_same_bits, linear, normal, pack, upload
from tests.backends.test_adapters import batch_of
from tests.backends.written_out.modules import WrittenOut

AVAILABLE = tuple(name for name in available_instruction_sets() if name != UNFUSED)
PLAIN = "avx2" if "avx2" in AVAILABLE else lineage(AVAILABLE[0])[0]
WRITTEN_OUT = ["amx", "avx512_vnni", "avx_vnni"]
FORMATS = {
    "int12": "int12",
    "int8": "int8",
    **{name: each for name, each in ENCODINGS.items() if "FP8" not in name and name != "no-kernel"},
    "levels past int8": Encoding("no zero", 8, 32),
    "bytes in long runs": replace(Q4_0, run=128),
    "factors in long runs": replace(Q5_K, run=64),
    "centred long runs": replace(Q6_K, run=32),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if "avx2" not in AVAILABLE:
        pytest.skip("The instructions are written out in AVX2.")
    return cache(lambda name: WrittenOut(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def written_out(build, monkeypatch):
    """Pretends that the processor has every x86 instruction set."""
    real = instruction_sets._module

    def module(name):
        return build(name).load() if name in WRITTEN_OUT else real(name.replace("512", "2"))

    runnable = ("amx", "avx512_vnni", "avx512", "avx_vnni", "avx2")
    monkeypatch.setattr(instruction_sets, "_module", module)
    monkeypatch.setattr(instruction_sets, "available_instruction_sets", lambda: runnable)
    monkeypatch.setattr(instruction_sets, "_fault", instruction_sets._fault.__wrapped__)
    monkeypatch.delenv(VARIABLE, raising=False)
    return build


@pytest.fixture(
    params=[
        *(name for name in AVAILABLE if name != PLAIN),
        *(pytest.param(f"{name} written out", marks=pytest.mark.slow) for name in WRITTEN_OUT),
    ]
)
def name(request):
    name, _, how = request.param.partition(" ")
    if how:
        request.getfixturevalue("written_out")
    return name


def weights_in(random, format, outputs, inputs):
    if not isinstance(format, str):
        return random_rows(random, format, outputs, inputs)
    weights = normal(random, outputs, inputs)
    weights[0], weights[1], weights[2, ::64], weights[3, ::64] = 1, -1, 500, -500
    return weights


def extreme_inputs(random, rows, inputs):
    x = normal(random, rows, inputs)
    x[0, ::64], x[1], x[2], x[3, ::64] = 500, 1, -1, -500
    return x


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_products_have_the_bits_of_the_plain_kernels(name, random, format):
    plain, backend = CpuBackend(1, "float16", PLAIN), CpuBackend(2, "float16", name)
    for outputs, inputs, counts in [
        (40, 576, (1, 2, 5, 17)),
        (20, 320, (3, 8, 37)),
        (9, 70, (16,)),
    ]:
        inputs += -inputs % (getattr(format, "rotation", 0) or 1)
        weights, x = weights_in(random, format, outputs, inputs), extreme_inputs(random, 37, inputs)
        own, expected = pack(backend, weights, format), pack(plain, weights, format)
        assert own.packed[0].tobytes() == expected.packed[0].tobytes()
        for count in counts:
            rows = x[:count]
            assert_same_bits(
                linear(backend, own, rows, outputs), linear(plain, expected, rows, outputs)
            )


@pytest.mark.parametrize("format", ["int12", Q4_K, Q4_0, Q8_0], ids=str)
def test_a_broken_row_stays_broken_and_spoils_no_other(name, random, format):
    backend, x = CpuBackend(1, "float16", name), normal(random, 18, 288)
    matrix = pack(backend, weights_in(random, format, 32, 288), format)
    whole = linear(backend, matrix, x, 32)
    x[0, 280], x[-1, 5] = np.nan, np.inf
    broken = linear(backend, matrix, x, 32)
    assert not np.isfinite(broken[[0, -1]]).any()
    assert_same_bits(broken[1:-1], whole[1:-1])


def test_gates_parts_adapters_and_several_blocks_of_rows_keep_the_bits(name, random):
    gate, up = weights_in(random, Q4_K, 21, 64), weights_in(random, "int12", 21, 64)
    x, bias, residual = normal(random, 200, 64), normal(random, 42), normal(random, 200, 21)
    update = LowRank(5, normal(random, 4, 64), normal(random, 30, 4))

    def run(backend):
        shape = MatrixShape(42, 64, True, "silu")
        matrix = backend.new_matrix(shape, (Part(21, Q4_K), Part(21, "int12")))
        matrix.write(0, gate)
        matrix.write(21, up)
        matrix.adapt(0, [update])
        return linear(backend, matrix, x, 21, bias, residual, batch_of([(90, 0), (110, -1)]))

    assert_same_bits(run(CpuBackend(3, "float16", name)), run(CpuBackend(1, "float16", PLAIN)))


@pytest.mark.parametrize("format", ["int12", Q4_K], ids=str)
def test_experts_with_few_rows_and_with_many_keep_the_bits(name, random, format):
    shape = ExpertsShape(4, hidden=96, inner=24, chosen=2, normalize=True, activation="silu")
    weights = [
        [weights_in(random, format, *size) for size in [(48, 96), (96, 24)]] for _ in range(4)
    ]
    x, logits = normal(random, 30, 96), normal(random, 30, 4) + np.array([3, 1, 0, -2])

    def run(backend):
        experts, out = backend.new_experts(shape, format), backend.empty(30, 96)
        for index, (gate_and_up, down) in enumerate(weights):
            experts.gate_and_up[index].write(0, gate_and_up)
            experts.down[index].write(0, down)
        experts.mix(upload(backend, x), upload(backend, logits), out, accumulate=False)
        return out

    assert_same_bits(run(CpuBackend(2, "float16", name)), run(CpuBackend(1, "float16", PLAIN)))


def test_the_checksums_are_those_of_the_portable_kernels():
    found = self_check.checksums(new_kernels("portable", 1))
    assert found == self_check.PORTABLE_CHECKSUMS, f"If bits were meant to change, use {found}"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has it")
@pytest.mark.parametrize("format", ["bfloat16", "int12"])
def test_the_unfused_kernels_are_close_and_have_their_own_version(format, random):
    unfused, portable = (CpuBackend(1, "float16", each) for each in (UNFUSED, "portable"))
    weights, x = normal(random, 48, 256), normal(random, 7, 256)
    own, fused = (linear(each, pack(each, weights, format), x, 48) for each in (unfused, portable))
    assert own == pytest.approx(fused, abs=1e-4) and (own != fused).any()
    assert_same_bits(linear(unfused, pack(unfused, weights, format), x[:1], 48), own[:1])
    assert unfused.kernel_version != portable.kernel_version


def test_an_instruction_set_passes_its_check(name):
    assert self_check.wrong_formats(new_kernels(name, 1)) == []


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int12", "int8", Q4_K, Q4_0, Q8_0], ids=str)
def test_amx_takes_over_from_vnni_at_sixteen_rows(written_out, random, format):
    backend = CpuBackend(1, "float16", "amx")
    matrix = pack(backend, weights_in(random, format, 16, 64), format)
    used = [written_out(name).control("used") for name in ("avx512_vnni", "amx")]
    for rows, expected in [(15, [1, 0]), (16, [0, 1])]:
        for flag in used:
            flag.value = 0
        linear(backend, matrix, normal(random, rows, 64), 16)
        assert [flag.value for flag in used] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "control", "taken", "reason"),
    [
        ("amx", "faulty", "avx512_vnni", "products in int12, Q4_K differ"),
        ("amx", "refusing", "avx512_vnni", "system refused"),
        ("avx512_vnni", "faulty", "avx512", "products in int12"),
    ],
)
def test_a_faulty_instruction_set_is_logged_and_the_next_is_taken(
    written_out, monkeypatch, caplog, broken, control, taken, reason
):
    fewer = {name: self_check.PORTABLE_CHECKSUMS[name] for name in ("int12", "Q4_K")}
    monkeypatch.setattr(self_check, "PORTABLE_CHECKSUMS", fewer)
    monkeypatch.setattr(written_out(broken).control(control), "value", 1)
    assert best_instruction_set() == taken
    last = caplog.records[-1]
    assert last.levelno == logging.WARNING and broken in last.message and reason in last.message

    monkeypatch.setenv(VARIABLE, broken)
    with pytest.raises(ConfigError, match=reason):
        best_instruction_set()


def test_an_install_whose_only_kernels_are_faulty_refuses_to_run(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(instruction_sets, "available_instruction_sets", lambda: (PLAIN,))
    monkeypatch.setattr(instruction_sets, "_PROVEN", ())
    monkeypatch.setattr(instruction_sets, "_fault", instruction_sets._fault.__wrapped__)
    assert best_instruction_set() == PLAIN
    monkeypatch.setitem(self_check.PORTABLE_CHECKSUMS, "Q6_K", 1)
    with pytest.raises(ConfigError, match=r"products in Q6_K differ.*make install"):
        best_instruction_set()


def test_the_environment_names_an_instruction_set(monkeypatch):
    available = available_instruction_sets()
    monkeypatch.delenv(VARIABLE, raising=False)
    assert best_instruction_set() == available[0]
    monkeypatch.setenv(VARIABLE, available[-1])
    assert best_instruction_set() == available[-1]
    absent = "avx2" if UNFUSED in available else UNFUSED
    monkeypatch.setenv(VARIABLE, absent)
    with pytest.raises(ConfigError, match=f"is '{absent}'.*only {', '.join(available)}"):
        best_instruction_set()


def test_without_kernels_a_clone_and_an_install_each_get_their_own_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(instruction_sets, "_is_built", lambda name: False)
    with pytest.raises(ConfigError, match=r"from the clone in .*start Python in another folder"):
        best_instruction_set()
    monkeypatch.setattr(instruction_sets, "__file__", str(tmp_path / "engine_core/a/b/c.py"))
    with pytest.raises(ConfigError, match=r"installed without its CPU kernels.*C\+\+17 compiler"):
        best_instruction_set()


def test_kernels_that_cannot_be_loaded_give_the_cause_and_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "_portable.abi3.so").write_text("no library")
    monkeypatch.setattr(sys.modules[instruction_sets.__package__], "__path__", [str(tmp_path)])
    for name in ("portable", UNFUSED, PLAIN):
        monkeypatch.delitem(sys.modules, f"{instruction_sets.__package__}._{name}", raising=False)
    with pytest.raises(ConfigError, match=r"portable kernels cannot be loaded: .*\.so.*libstdcxx"):
        best_instruction_set()


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="It needs qemu-user."
)
@pytest.mark.parametrize(
    ("processor", "best"),
    [
        ("Haswell", "avx2"),
        ("Haswell,vendor=HygonGenuine", "avx2"),
        ("Haswell,-f16c", UNFUSED),
        ("Haswell,-xsave", UNFUSED),
        ("Nehalem", UNFUSED),
    ],
)
def test_even_the_module_for_avx512_can_ask_a_lesser_processor_what_it_has(processor, best):
    program = "import _avx512; print(*_avx512.runnable_instruction_sets())"
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-E", "-S", "-c", program]
    folder = Path(instruction_sets.__file__).parent
    assert subprocess.check_output(command, cwd=folder, text=True).split() == [best, "portable"]


@pytest.mark.skipif(platform.system() != "Linux", reason="It reads /proc/cpuinfo.")
def test_the_processor_has_what_linux_says_it_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": {"avx512f", "avx512bw", "avx512dq"},
        "avx512_vnni": {"avx512_vnni"},
        "neon_dotprod": {"asimddp"},
        "neon_i8mm": {"i8mm"},
    }
    runnable = runnable_instruction_sets()
    assert {name for name in needs if needs[name] <= flags} == needs.keys() & runnable
    # An older Linux does not list AVX-VNNI, and a sandbox may list AMX and not support it.
    assert "avx_vnni" in runnable or "avx_vnni" not in flags
    assert "amx_int8" in flags or "amx" not in runnable
