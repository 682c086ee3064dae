import contextlib
import http.client

from tests.frontend.http.servers import say


def test_an_offer_of_http_2_is_declined_and_the_body_still_read(server):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    reply = server.post("/v1/completions", {"prompt": say("hello")}, offer)
    assert reply.json["choices"][0]["text"] == "hello"


def test_a_header_that_never_ends_is_refused(server):
    with server.socket() as connection:
        with contextlib.suppress(ConnectionError):  # it may hang up before all is sent
            connection.sendall(b"GET /health HTTP/1.1\r\nX-Endless: " + b"a" * 70_000)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert (response.status, b"65536 bytes" in response.read()) == (400, True)


def test_large_headers_do_not_add_up_over_a_connection(server):
    with server.connection() as connection:
        for _ in range(5):
            connection.request("GET", "/health", headers={"Cookie": "a" * 30_000})
            with connection.getresponse() as response:
                assert response.status == 200
