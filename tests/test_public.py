import subprocess
import sys

import pytest

import engine_core


def test_every_public_name_is_listed_and_imported_by_a_star():
    imported = {}
    exec("from engine_core import *", imported)
    assert {"LLM", "SamplingParams"} <= set(engine_core.__all__) <= set(dir(engine_core))
    assert imported.keys() - {"__builtins__"} == set(engine_core.__all__)


def test_a_private_name_is_not_passed_on():
    with pytest.raises(ImportError, match="CoreClient"):
        from engine_core import CoreClient  # noqa: F401


def test_a_core_loads_no_frontend():
    script = (
        "import sys, engine_core.core.__main__, engine_core.cli.main, engine_core.cli.core;"
        "assert not {'engine_core.frontend', 'engine_core.client'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
