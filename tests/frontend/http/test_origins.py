"""Another site's page cannot use the server through a browser. Every other caller can."""

import pytest
from starlette.datastructures import Headers

from engine_core.frontend.http.access import RefuseForeignPages
from engine_core.frontend.http.options import ServerOptions
from engine_core.proto.errors import ConfigError

FOREIGN = "https://other.example"


def refusal(headers, address="127.0.0.1", **options):
    guard = RefuseForeignPages(None, ServerOptions(**options), address)
    error = guard.refusal(Headers({"Host": "localhost:8000"} | headers))
    return error and error.code


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize", "/update_weights"])
def test_a_foreign_page_is_refused_before_any_route_is_looked_for(server, path):
    plain = {"Content-Type": "text/plain"}
    reply = server.post(path, {"prompt": "a"}, plain | {"Origin": FOREIGN})
    assert reply.status == 403 and "--allowed-origins" in reply.error["message"]
    rebound = {"Host": f"other.example:{server.port}", "Sec-Fetch-Site": "same-origin"}
    reply = server.post(path, {"prompt": "a"}, rebound | {"Origin": f"http://{rebound['Host']}"})
    assert reply.status == 403 and "--allowed-hosts" in reply.error["message"]


def test_the_own_page_and_curl_are_served(server):
    curl = {"Content-Type": "application/x-www-form-urlencoded"}
    for headers in ({"Origin": server.url}, curl):
        assert server.post("/v1/completions", {"prompt": "a"}, headers).status == 200


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "", "http://localhost:3000", "http://localhost:8000.other.example"]
)
@pytest.mark.parametrize("options", [{}, {"api_key": ["k"]}, {"address": "0.0.0.0"}])
def test_an_origin_is_refused_on_any_server_unless_it_is_listed(origin, options):
    headers = {"Origin": origin, "Sec-Fetch-Site": "same-site"}
    assert refusal(headers, **options) == "origin_not_allowed"
    assert refusal(headers, **options, allowed_origins=["https://a"]) == "origin_not_allowed"
    for listed in (origin, "*"):
        assert refusal(headers, **options, allowed_origins=[listed]) is None


@pytest.mark.parametrize(
    "host",
    ["LOCALHOST.", "a.localhost:1", "[::1]:8000", "[::1]", "10.1.2.3:80", "host.docker.internal"],
)
def test_a_name_that_cannot_be_rebound_is_always_answered(host):
    assert refusal({"Host": host}) is None
    assert refusal({"Host": host}, "0.0.0.0", allowed_hosts=["llm.example"]) is None


@pytest.mark.parametrize("host", ["engine:8000", "localhost.a.example", "127.0.0.1.a.example"])
def test_other_names_are_refused_on_loopback_with_no_key_or_once_any_is_listed(host):
    headers = {"Host": host}
    assert refusal(headers) == refusal(headers, "::1") == "host_not_allowed"
    assert refusal(headers, "0.0.0.0", allowed_hosts=["llm.example"]) == "host_not_allowed"
    assert refusal(headers, "0.0.0.0") is refusal(headers, api_key=["k"]) is None
    assert refusal(headers, allowed_hosts=["*"]) is refusal(headers, allowed_hosts=[host]) is None


def test_the_page_works_behind_a_proxy_that_keeps_host_or_rewrites_it():
    page = {"Origin": "https://llm.example"}
    assert refusal(page | {"Host": "llm.example"}, allowed_hosts=["LLM.example"]) is None
    assert refusal(page | {"Sec-Fetch-Site": "same-origin"}) is None


@pytest.mark.parametrize("host", ["https://llm.example", "*.example"])
def test_an_allowed_host_that_could_never_match_is_a_mistake(host):
    with pytest.raises(ConfigError, match="--allowed-hosts takes a name"):
        ServerOptions(allowed_hosts=[host]).check()
