"""The manual's Python examples run, and its tables name what the code has."""

import re
import subprocess
import sys

import msgspec
import pytest

import engine_core
from engine_core import LoRARequest, PoolingParams, SamplingParams
from engine_core.proto import messages
from engine_core.proto.config import EngineConfig, PoolConfig
from tests.processes import COMMAND, REAL_MODEL, ROOT, Core

PAGES = [
    "README.md",
    "docs/python.md",
    "docs/sampling.md",
    "docs/protocol.md",
    "docs/deployment.md",
]


def read(page):
    return (ROOT / page).read_text()


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, tmp_path, own_sockets):
    examples = re.findall(r"^```python\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples))
    with Core([COMMAND, "--model", REAL_MODEL]) as core:
        subprocess.run([sys.executable, "examples.py", core.address], cwd=tmp_path, check=True)


def test_every_option_and_parameter_is_described():
    for name in EngineConfig.__struct_fields__:
        assert re.search(f"`--(\\[no-])?{name.replace('_', '-')}`", read("docs/running.md")), name
    for name in PoolConfig.__struct_fields__:
        assert f"`--{name.replace('_', '-')}`" in read("docs/deployment.md")
    for name in SamplingParams.__struct_fields__:
        assert f"`{name}`" in read("docs/sampling.md")
    for name in PoolingParams.__struct_fields__:
        assert f"`{name}`" in read("docs/embeddings.md")
    for name in LoRARequest.__dataclass_fields__:
        assert f"`{name}`" in read("docs/adapters.md")


@pytest.mark.parametrize("name", engine_core.__all__)
def test_every_public_name_is_described_with_its_fields(name):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    prose = re.sub(r"^```.*?^```", "", pages, flags=re.MULTILINE | re.DOTALL)
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    public = getattr(engine_core, name)
    fields = [
        *getattr(public, "__struct_fields__", ()),
        *getattr(public, "__dataclass_fields__", ()),
    ]
    if name.endswith("EngineArgs"):  # its fields are the options, which are described as flags
        fields = []
    assert {name, *fields} - described == set()


def test_every_field_on_the_wire_is_described():
    page = read("docs/protocol.md")
    for struct in vars(messages).values():
        if isinstance(struct, msgspec.StructMeta) and struct.__module__ == messages.__name__:
            assert [name for name in struct.__struct_fields__ if name not in page] == []


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
