"""What a user installs: a wheel built from the source distribution, in an environment far from this
checkout that has the package's own dependencies and no others."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from engine_core import ConfigError, InvalidRequestError, LLMEngine, SamplingParams
from engine_core.backends.cpu import instruction_sets
from engine_core.proto import extras
from tests.processes import ROOT
from tests.tiny_models import write_tiny_llama
from tests.tiny_vision import data_url, random_image, write_tiny_smolvlm

CPU = Path("engine_core/backends/cpu")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BUILT = sorted(path.name for path in (ROOT / CPU).glob("*.so"))
STUBS = ("only.cpp", "extensions/module.cpp")
OLD_COMPILER = """#!/bin/sh
case "$*" in *-mavxvnni* | *-mamx* | *+i8mm*) exit 1;; esac
exec c++ "$@"
"""


def run(*command, cwd, **variables):
    inherited = os.environ.keys() - {"PYTHONPATH", "ENGINE_CORE_KERNELS"}
    environment = {name: os.environ[name] for name in inherited} | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def build(kind, source, **variables):
    call = f"import setuptools.build_meta as backend; backend.build_{kind}('dist')"
    succeed(sys.executable, "-c", call, cwd=source, **variables)
    [made] = source.glob("dist/*")
    return made


def modules_in(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    return sorted(Path(name).name for name in names if name.endswith(".so"))


def dependencies(requirements, extra=""):
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            yield (found := distribution(requirement.name))
            for wanted in requirement.extras or [""]:
                yield from dependencies(found.requires or [], wanted)


def install(wheel, home):
    """Returns the folder of commands. The dependencies are links into the tests' environment."""
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    succeed(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=home)
    for each in {each.name: each for each in dependencies(PROJECT["dependencies"])}.values():
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    return home / "bin"


@pytest.fixture(scope="module")
def unpack(tmp_path_factory):
    """Gives a new copy of the source distribution at each call."""
    made = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    checkout = tmp_path_factory.mktemp("checkout") / "source"
    archive = build("sdist", shutil.copytree(ROOT, checkout, symlinks=True, ignore=made))

    def unpack():
        shutil.unpack_archive(archive, folder := tmp_path_factory.mktemp("sdist"))
        [source] = folder.iterdir()
        return source

    return unpack


@pytest.fixture(scope="module")
def wheel(unpack):
    """The checkout's modules stand where an earlier build would have left them, so that the same
    C++ is not compiled twice."""
    source = unpack()
    with (source / "setup.cfg").open("a") as settings:
        settings.write("[build]\nbuild_lib = earlier\n")
    (source / "earlier" / CPU).mkdir(parents=True)
    for name in BUILT:
        shutil.copyfile(ROOT / CPU / name, source / "earlier" / CPU / name)
    return build("wheel", source)


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("bare"))


@pytest.fixture
def stubbed(unpack):
    """The source, with one small file in place of each kind of module."""
    source = unpack()
    for path in (source / CPU).glob("kernels/**/*.cpp"):
        path.unlink()
    for name in STUBS:
        (source / CPU / "kernels" / name).write_text("int answer() { return 1; }\n")
    return source


def build_in_place(source, **variables):
    return run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, **variables)


def built_in_place(source, **variables):
    """When each module was written."""
    result = build_in_place(source, **variables)
    assert result.returncode == 0, result.stderr
    return {path.name: path.stat().st_mtime_ns for path in (source / CPU).glob("*.so")}


def test_the_source_distribution_has_every_file_of_the_kernels(unpack):
    def names(root):
        return sorted(path.name for path in (root / CPU).glob("kernels/**/[!.]*"))

    assert names(unpack()) == names(ROOT)


def test_a_wheel_has_one_package_and_every_instruction_set(wheel):
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {folder for folder in folders if not folder.endswith(".dist-info")} == {"engine_core"}
    assert "-abi3-" in wheel.name
    assert modules_in(wheel) == BUILT
    assert "_portable.abi3.so" in BUILT


def test_a_bare_install_converts_a_slow_tokenizer_and_generates_quietly(bare, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    stored = json.loads((model / "tokenizer.json").read_text())["model"]
    (model / "tokenizer.json").unlink()
    (model / "vocab.json").write_text(json.dumps(stored["vocab"]))
    (model / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in stored["merges"]))
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "GPT2Tokenizer"
    (model / "tokenizer_config.json").write_text(json.dumps(settings))

    words = ["generate", "hello", "--model", model, "--seed", "0", "--min-tokens", "30"]
    result = succeed(bare / "engine-core", *words, cwd=bare)
    assert result.stdout.strip()
    assert "torch" not in result.stderr.lower()


IMPORT_ALL = """
import importlib, pathlib, sys, engine_core
from engine_core.cli.main import COMMANDS
from engine_core.frontend.http.page import build_page

assert pathlib.Path(engine_core.proto.__file__).is_relative_to(sys.prefix)
build_page()
for command in COMMANDS:
    importlib.import_module(f"engine_core.cli.{command}")
"""

TRY_EACH = """
import json, sys
from engine_core import ConfigError, LLMEngine

for options in json.loads(sys.argv[1]):
    try:
        LLMEngine.in_process(**options)
    except ConfigError as error:
        print(error)
"""


def test_a_bare_install_has_every_command_and_the_page(bare):
    succeed(bare / "python", "-c", IMPORT_ALL, cwd=bare)


def test_whatever_needs_torch_names_the_extra(bare, tiny_model, tmp_path):
    unknown = write_tiny_llama(tmp_path / "unknown", model_type="olmo")
    cases = [
        ("reference backend", {"model": tiny_model, "backend": "reference"}),
        ("transformers' modules", {"model": tiny_model, "model_impl": "transformers"}),
        ("transformers' modules", {"model": unknown}),
        ("tensor_parallel_size", {"model": tiny_model, "tensor_parallel_size": 2}),
        ("vision tower", {"model": write_tiny_smolvlm(tmp_path / "vision")}),
    ]
    options = json.dumps([options for _, options in cases], default=str)
    errors = succeed(bare / "python", "-c", TRY_EACH, options, cwd=bare).stdout.splitlines()
    for (feature, _), error in zip(cases, errors, strict=True):
        assert feature in error and error.endswith("pip install 'engine-core[torch]'")


def test_measuring_a_url_names_its_extra(bare):
    result = run(bare / "engine-core", "bench", "--url", "http://127.0.0.1:1", cwd=bare)
    [line] = result.stderr.splitlines()
    assert line.endswith("pip install 'engine-core[bench]'")


@pytest.mark.parametrize("module", ["PIL", "aiohttp"])
def test_an_image_names_the_extra_that_a_frontend_lacks(module, tmp_path, monkeypatch):
    image = data_url(random_image()) if module == "PIL" else "http://127.0.0.1:1/image.png"
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": image}}
    with LLMEngine.in_process(write_tiny_smolvlm(tmp_path), max_model_len=64) as engine:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InvalidRequestError, match=rf"{module} is not.*engine-core\[images]"):
            engine.add_request("a", prompt, SamplingParams())


def test_a_torch_that_is_too_old_names_the_extra(tmp_path, monkeypatch):
    oldest = ".".join(map(str, extras.OLDEST_TORCH))
    assert f"torch>={oldest}" in PROJECT["optional-dependencies"]["torch"]
    (record := tmp_path / "torch-2.9.1+cpu.dist-info").mkdir()
    (record / "METADATA").write_text("Name: torch\nVersion: 2.9.1+cpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"2\.9\.1\+cpu is older than.*engine-core\[torch]"):
        extras.require_torch("This")


def test_with_no_compiler_a_client_works_and_a_core_says_what_is_missing(
    unpack, tiny_core, tmp_path
):
    wheel = build("wheel", unpack(), PATH=str(tmp_path), CC="cc", CXX="c++")
    assert modules_in(wheel) == []
    command = install(wheel, tmp_path / "home") / "engine-core"
    words = ["generate", "hello", "--seed", "0", "--min-tokens", "9", "--max-tokens", "9"]
    assert succeed(command, *words, "--connect", tiny_core.address, cwd=tmp_path).stdout.strip()
    # It says so before it looks for the model, which could take long to download.
    refused = run(command, "--model", tmp_path / "absent", cwd=tmp_path)
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 1 and "C++17 compiler" in line


def test_kernels_that_are_asked_for_need_a_compiler(stubbed):
    result = build_in_place(stubbed, ENGINE_CORE_KERNELS="all", CXX="/absent/c++")
    assert result.returncode and "No working C++17 compiler" in result.stderr


def test_an_error_in_the_kernels_fails_the_install(stubbed):
    (stubbed / CPU / "kernels/only.cpp").write_text("int answer() { return undeclared; }\n")
    result = build_in_place(stubbed)
    assert result.returncode and "undeclared" in result.stderr


def test_each_module_is_built_once_until_its_source_changes(stubbed):
    native = built_in_place(stubbed, ENGINE_CORE_KERNELS="native")
    needed = instruction_sets.lineage(instruction_sets.available_instruction_sets()[0])
    assert native.keys() == {f"_{name}.abi3.so" for name in needed}
    every = built_in_place(stubbed)
    assert sorted(every) == BUILT and native.items() <= every.items()

    for name in STUBS:
        (stubbed / CPU / "kernels" / name).write_text("int answer() { return 2; }\n")
    rebuilt = built_in_place(stubbed, ENGINE_CORE_KERNELS="native")
    assert rebuilt.keys() == native.keys() and rebuilt != native


def test_an_old_compiler_leaves_out_the_extensions_that_it_lacks(stubbed, tmp_path):
    (old := tmp_path / "old").write_text(OLD_COMPILER)
    old.chmod(0o755)
    built = built_in_place(stubbed, ENGINE_CORE_KERNELS="all", CXX=str(old))
    assert sorted(built) == [name for name in BUILT if not re.search("avx_vnni|amx|i8mm", name)]


@pytest.mark.parametrize("name", [name[1:].partition(".")[0] for name in BUILT])
def test_a_native_install_runs_the_most_of_it_that_it_can(name, monkeypatch):
    runnable, built = instruction_sets.runnable_instruction_sets(), instruction_sets.lineage(name)
    monkeypatch.setattr(instruction_sets, "_is_built", built.__contains__)
    assert instruction_sets.runnable_instruction_sets() == runnable
    if usable := [each for each in built if each in runnable]:
        assert instruction_sets.best_instruction_set() == usable[-1]
    else:
        with pytest.raises(ConfigError, match=f"only for {built[0]}, which this processor cannot"):
            instruction_sets.best_instruction_set()
