import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine_core.frontend.pipeline.images import limits
from engine_core.frontend.pipeline.images.download import download_images_blocking
from engine_core.proto.errors import InvalidRequestError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, argument = self.path.partition("?")
        if path == "/hang":
            self.rfile.read(1)  # until the client hangs up
            return
        self.send_response({"/go": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        self.send_header("Location", argument or "/loop")
        self.end_headers()
        self.wfile.write(bytes(int(argument)) if path == "/zeros" else path.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def new_server():
    servers = []

    def start():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_addresses_of_a_listed_host_become_bytes_and_each_is_fetched_once(new_server):
    server = new_server()
    images = [f"{server.url}/a", "data:,", f"{server.url}/go?/b", b"file", f"{server.url}/a"]
    fetched = download_images_blocking(images, ["127.0.0.1"])
    assert fetched == [b"/a", "data:,", b"/b", b"file", b"/a"]
    assert server.paths == ["/a", "/go?/b", "/b"]


def test_a_host_that_is_not_listed_is_never_dialled(new_server):
    listed, other = new_server(), new_server()
    attempts = [
        (f"{other.url}/a", []),
        (f"{other.url}/a", [listed.host]),
        (f"http://{listed.host}@{other.host}/a", [listed.host]),
        (f"{listed.url}/go?{other.url}/a", [listed.host]),
        (f"{listed.url}/go?//{other.host}/a", [listed.host]),
    ]
    for address, hosts in attempts:
        with pytest.raises(InvalidRequestError, match="not in allowed_media_domains"):
            download_images_blocking([address], hosts)
    assert other.paths == []


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["/missing"], "status 404"),
        (["/loop"], "more than 5 times"),
        (["/go?file:///cat.png"], "the scheme 'file'"),
        (["/go?http://127.0.0.1:99999"], "ValueError"),
        (["/zeros?101"], "an image may have 100 bytes"),
        (["/zeros?100", "/zeros?51"], "150 in all"),
    ],
)
def test_a_fetch_that_goes_wrong_is_refused(new_server, monkeypatch, paths, message):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 150)
    server = new_server()
    with pytest.raises(InvalidRequestError, match=message):
        download_images_blocking([server.url + path for path in paths], [server.host])


def test_a_server_that_never_answers_is_given_up_on(new_server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_SECONDS", 0.1)
    server = new_server()
    with pytest.raises(InvalidRequestError, match=r"have 0\.1 seconds"):
        download_images_blocking([f"{server.url}/hang"], [server.host])
