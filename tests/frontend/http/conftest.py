import pytest

from tests.frontend.http.servers import Server
from tests.processes import REAL_MODEL


@pytest.fixture(scope="session")
def server(fake_core):
    with Server.on(fake_core) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_core, tmp_path_factory):
    # Spelled out in full, tools would not fit this model's context.
    template = tmp_path_factory.mktemp("template") / "brief.jinja"
    template.write_text("{{ messages[-1].content[-99:] }}")
    with Server.on(tiny_core, "--served-model-name", "tiny", "--chat-template", template) as server:
        yield server


@pytest.fixture(scope="module")
def real_server():
    with Server("--model", REAL_MODEL) as server:
        yield server
