"""What a user installs: a wheel built from the source distribution, far from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.processes import ROOT


@pytest.mark.timeout(600)
def test_a_wheel_generates_outside_the_checkout(tiny_model, tmp_path):
    made = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=made)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    [wheel] = source.glob("dist/*-abi3-*.whl")
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {folder for folder in folders if not folder.endswith(".dist-info")} == {"engine_core"}

    # A new environment that borrows our dependencies, but not our editable install.
    home = tmp_path / "home"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    where = "import engine_core.proto as proto; print(proto.__file__)"
    found = subprocess.check_output([home / "bin/python", "-c", where], cwd=home, text=True)
    assert Path(found.strip()).is_relative_to(packages)
    page = "from engine_core.frontend.http.page import build_page; build_page()"
    subprocess.run([home / "bin/python", "-c", page], cwd=home, check=True)
    words = ["generate", "hello", "--model", tiny_model, "--seed", "0", "--min-tokens", "30"]
    assert subprocess.check_output([home / "bin/engine-core", *words], cwd=home).strip()
