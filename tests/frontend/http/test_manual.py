"""The manual's examples run, and its tables miss nothing."""

import re
import subprocess

from engine_core.frontend.api.config import ModelOptions
from engine_core.frontend.http.options import ServerOptions
from tests.processes import COMMAND, ROOT

SERVING = (ROOT / "docs/serving.md").read_text()
TOOLS = (ROOT / "docs/tools.md").read_text()


def example(page, language):
    [block] = re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
    return block


def test_the_client_example_runs(tiny_server, capsys):
    exec(example(SERVING, "python").replace("http://127.0.0.1:8000", tiny_server.url), {})
    assert capsys.readouterr().out.endswith(("Paris\n", "Oslo\n", "Lima\n"))


def test_the_tools_examples_run(tiny_server, fake_core, capsys):
    over_http, from_python = re.findall("```python\n(.*?)```", TOOLS, re.DOTALL)
    exec(over_http.replace("http://127.0.0.1:8000", tiny_server.url), {})
    assert re.match(r"weather {.*'city': '(Oslo|Lima)'", capsys.readouterr().out)
    exec(from_python.replace("connect()", f"connect({fake_core.address!r})"), {})
    assert capsys.readouterr().out.endswith(" []\n")


def test_the_batch_example_runs(fake_core):
    lines = example((ROOT / "docs/batch.md").read_text(), "jsonl")
    command = [COMMAND, "batch", "-i", "/dev/stdin", "-o", "/dev/stdout", "--connect"]
    result = subprocess.run(
        [*command, fake_core.address], input=lines, capture_output=True, text=True
    )
    assert "2 answered, 0 failed" in result.stderr


def test_every_flag_and_metric_is_listed(server):
    for name in ServerOptions.__struct_fields__ + ModelOptions.__struct_fields__:
        assert f"`--{name.replace('_', '-')}`" in SERVING
    for name in re.findall(r"# TYPE vllm:(\w+)", server.get("/metrics").raw.decode()):
        assert f"`{name.removesuffix('_total')}`" in SERVING
