"""A server that is started with a line written for vLLM."""

import contextlib
import http.client
import json
import os
import ssl
from types import SimpleNamespace

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from engine_core import ConfigError
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.http.port import tls_context
from tests.frontend.http.servers import Server
from tests.processes import PATIENCE

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    pems = {"ca": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return SimpleNamespace(authority=authority, **{name: str(folder / name) for name in pems})


@pytest.fixture(scope="module")
def ported(tiny_model, tls):
    flags = [
        *(tiny_model, "--served-model-name", "a", "b", "--max_model_len", "0.25k", "--seed", "1"),
        *("--ssl-certfile", tls.cert, "--ssl-keyfile", tls.key),
        *("--ssl-ca-certs", tls.ca, "--ssl-cert-reqs", "2", "--root-path", "/llm/"),
        *("--allowed-origins", '["https://a.test", "https://b.test"]', "--enable-chunked-prefill"),
        *("--override-generation-config", '{"max_new_tokens": 6}', "-asc", "2"),
    ]
    with Server(*flags, env=os.environ | {"VLLM_API_KEY": "sesame"}) as server:
        yield server


@pytest.fixture
def call(ported, tls):
    def call(path, body=None, headers=KEY, certified=True):
        context = ssl.create_default_context(cafile=tls.ca)
        if certified:
            tls.authority.issue_cert("client.test").configure_cert(context)
        opened = http.client.HTTPSConnection(
            "127.0.0.1", ported.port, timeout=PATIENCE, context=context
        )
        with contextlib.closing(opened) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    return call


def test_it_speaks_tls_to_clients_with_a_certificate(ported, call):
    assert ported.url.startswith("https://")
    assert [each["id"] for each in json.loads(call("/v1/models")[1])["data"]] == ["a", "b"]
    with pytest.raises(OSError):
        call("/health", certified=False)
    with pytest.raises((OSError, http.client.HTTPException)):
        ported.get("/health")


@pytest.mark.parametrize("root", ["", "/llm"])
def test_vllms_variable_guards_it_with_or_without_the_root_path(call, root):
    assert call(f"{root}/v1/models")[0] == call(f"{root}/health", headers={})[0] == 200
    assert call(f"{root}/v1/models", headers={})[0] == 401


def test_each_origin_in_the_list_is_allowed(call):
    origins = ("https://a.test", "https://b.test", "https://c.test")
    assert [call("/v1/models", headers=KEY | {"Origin": o})[0] for o in origins] == [200, 200, 403]


def test_max_new_tokens_caps_every_request(call):
    for asked, made in ((None, 6), (-1, 6), (0, 0), (3, 3), (1000, 6)):
        _, raw = call("/v1/completions", {"prompt": "a", "max_tokens": asked, "ignore_eos": True})
        assert json.loads(raw)["usage"]["completion_tokens"] == made
    assert call("/v1/completions", {"prompt": "a", "min_tokens": 7})[0] == 400


def test_its_workers_do_not_repeat_each_others_samples(call):
    body = {"prompt": "a", "ignore_eos": True, "temperature": 2, "return_token_ids": True}
    choices = [json.loads(call("/v1/completions", body)[1])["choices"][0] for _ in range(20)]
    assert len({tuple(each["token_ids"]) for each in choices}) == 20


def test_it_says_what_it_ignored_once(ported):
    assert ported.log.count("--enable-chunked-prefill") == 1


def test_bad_tls_files_are_refused_with_the_flag(tls, tmp_path):
    with open(tls.key, "rb") as file:
        key = serialization.load_pem_private_key(file.read(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (locked := tmp_path / "locked").write_bytes(
        key.private_bytes(*form, serialization.BestAvailableEncryption(b"word"))
    )
    good = {"ssl_certfile": tls.cert, "ssl_keyfile": tls.key}
    for changes, cause in (
        ({"ssl_certfile": None}, "need --ssl-certfile"),
        ({"ssl_keyfile": None}, "with no --ssl-keyfile"),
        ({"ssl_keyfile": "absent"}, "--ssl-keyfile absent: No such file"),
        ({"ssl_keyfile": str(locked)}, "has a password"),
        ({"ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        ({"ssl_ca_certs": tls.key}, "Cannot use --ssl-ca-certs"),
        ({"ssl_ciphers": "nonsense"}, "Cannot use --ssl-ciphers nonsense"),
    ):
        with pytest.raises(ConfigError, match=cause):
            tls_context(ServerOptions(**good | changes))
