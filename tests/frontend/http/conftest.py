import sys

import pytest

from tests.frontend.http.servers import Server
from tests.processes import REAL_MODEL

EAGER = """
from engine_core.cli.main import main
from engine_core.frontend.http import exchange
exchange.KEEP_ALIVE_SECONDS = 0.02
main()
"""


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


@pytest.fixture(scope="session")
def eager(fake_core):
    """It sends keep-alives all the time, and can be paused."""
    program = sys.executable, "-c", EAGER
    with Server.on(fake_core, "--enable-admin-api", program=program) as server:
        yield server


@pytest.fixture(scope="module")
def real_server():
    with Server("--model", REAL_MODEL) as server:
        yield server
