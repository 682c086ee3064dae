import runpy
import sys
from pathlib import Path

import pytest

import scripts

ROOT = Path(scripts.__file__).parent
COMMANDS = [path for path in sorted(ROOT.rglob("*.py")) if "__main__" in path.read_text()]


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: path.stem)
def test_a_script_explains_itself_and_measures_nothing(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(path), run_name="__main__")
    assert ended.value.code == 0 and capsys.readouterr().out.startswith("usage: ")
