"""The manual's Python examples run, and its tables name what the code has."""

import os
import re
import subprocess
import sys
import tempfile

import msgspec
import pytest

import engine_core
from engine_core import LoRARequest, PoolingParams, SamplingParams
from engine_core.proto import messages
from engine_core.proto.config import EngineConfig, PoolConfig
from tests.processes import COMMAND, REAL_MODEL, ROOT, Core

PAGES = {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")}


def read(page):
    return (ROOT / page).read_text()


def without_code(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


def run_examples(page, folder, *arguments, **options):
    examples = re.findall(r"^```python\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)
    assert examples
    (folder / "examples.py").write_text("\n".join(examples))
    subprocess.run([sys.executable, "examples.py", *arguments], cwd=folder, check=True, **options)


@pytest.fixture(scope="module")
def running_core(runtime_folder):
    """A core's address, and an environment in which that is the default."""
    environment = os.environ | {"XDG_RUNTIME_DIR": tempfile.mkdtemp(dir=runtime_folder)}
    with Core([COMMAND, "--model", REAL_MODEL], env=environment) as core:
        yield core.address, environment


@pytest.mark.parametrize("page", ["docs/python.md", "docs/sampling.md", "docs/protocol.md"])
def test_a_pages_examples_run_in_order_on_a_running_core(page, tmp_path, running_core):
    address, environment = running_core
    run_examples(page, tmp_path, address, env=environment)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/deployment.md", "docs/cache.md", "docs/store.md"]
)
def test_a_pages_examples_launch_their_own_cores(page, tmp_path, own_sockets):
    run_examples(page, tmp_path)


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
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", without_code(pages)))))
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


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"]\((?!https?:)([^)]+)", without_code(page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}"


def test_every_source_file_and_script_that_a_page_names_exists():
    folders = ("client", "engine_core", "frontend", "proto", "scripts", "tests")
    paths = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.*")]
    for page in PAGES - {ROOT / "CHANGELOG.md"}:  # which also names what is gone
        text = page.read_text()
        for name in re.findall(r"`(\w+/[\w/]+\.(?:py|cpp|h))`", text):  # the end of a path will do
            assert any(path.endswith(f"/{name}") for path in paths), f"{page.name} names {name}"
        for module in re.findall(r"\b(?:scripts|tests)(?:\.\w+)+", text):
            path = ROOT.joinpath(*module.split("."))
            assert path.with_suffix(".py").exists() or path.is_dir(), f"{page.name} names {module}"
