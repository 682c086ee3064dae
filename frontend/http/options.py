"""The server's options. Each is declared here once, and its flag comes from the field."""

from typing import Annotated

import msgspec
from msgspec import Meta

from engine_core.frontend.api.config import Text
from engine_core.proto.config import SEVERAL
from engine_core.proto.errors import ConfigError

API_KEY_VARIABLE = "ENGINE_CORE_API_KEY"
API_KEY_VARIABLES = (API_KEY_VARIABLE, "VLLM_API_KEY")
"""The first that is set holds the server's key."""


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1, description="where to listen")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 picks a free one")] = 8000
    api_server_count: Annotated[
        int, Meta(ge=1, le=256, description="how many server processes share the port")
    ] = 1
    api_key: (
        Annotated[
            list[Text],
            Meta(
                description=f"require one of these keys (default: ${API_KEY_VARIABLE}, or vLLM's)",
                extra=SEVERAL,
            ),
        ]
        | None
    ) = None
    allowed_origins: (
        Annotated[
            list[Text],
            Meta(
                description="let pages from this origin, a JSON list, or '*' call the API",
                extra={"action": "json_list"},
            ),
        ]
        | None
    ) = None
    allowed_hosts: (
        Annotated[
            list[Text],
            Meta(
                description="answer only to this name, localhost and IP addresses, or with '*' "
                "to any name; repeatable (default: any, unless on loopback with no key)"
            ),
        ]
        | None
    ) = None
    root_path: (
        Annotated[str, Meta(description="also answer under this path, for a proxy that keeps it")]
        | None
    ) = None
    ssl_certfile: Annotated[Text, Meta(description="serve HTTPS with this certificate")] | None = (
        None
    )
    ssl_keyfile: Annotated[Text, Meta(description="its key, if that is in a file apart")] | None = (
        None
    )
    ssl_ca_certs: Annotated[Text, Meta(description="the CAs of clients' certificates")] | None = (
        None
    )
    ssl_cert_reqs: Annotated[
        int,
        Meta(ge=0, le=2, description="a client's certificate is 0 unused, 1 optional, 2 needed"),
    ] = 0
    ssl_ciphers: Annotated[Text, Meta(description="OpenSSL's list, for TLS 1.2")] | None = None
    allow_runtime_lora_updating: Annotated[
        bool, Meta(description="let clients load and unload LoRA adapters, from any path")
    ] = False
    enable_admin_api: Annotated[
        bool,
        Meta(description="let clients pause the engine, put it to sleep and change its weights"),
    ] = False
    max_body_bytes: Annotated[int, Meta(ge=1, description="a larger request gets 413")] = 16 * 2**20
    max_num_queued_reqs: Annotated[
        int, Meta(ge=1, description="the most sequences in flight for a model; more get 429")
    ] = 4096
    responses_store_bytes: Annotated[
        int, Meta(ge=0, description="the space for stored /v1/responses; 0 stores none")
    ] = 256 * 2**20
    responses_store_seconds: Annotated[
        float, Meta(ge=1, le=1e9, description="how long a stored response can be used")
    ] = 86400.0
    shutdown_delay: Annotated[
        float, Meta(ge=0, le=1e6, description="seconds after SIGTERM that it still takes requests")
    ] = 0.0
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=1e6, description="seconds that requests get to finish after SIGTERM")
    ] = 30.0
    api_server_timeout: Annotated[
        float,
        Meta(ge=1, le=1e6, description="seconds after which a frozen server process is replaced"),
    ] = 30.0
    log_stats_interval: Annotated[
        float, Meta(ge=0, le=1e6, description="seconds between log lines while busy; 0 for none")
    ] = 10.0

    def check(self) -> None:
        for host in self.allowed_hosts or ():
            if "/" in host or ("*" in host and host != "*"):
                raise ConfigError(
                    f"--allowed-hosts takes a name such as llm.example.com, or '*', but got "
                    f"{host!r}."
                )
        if self.allow_runtime_lora_updating and self.api_server_count > 1:
            raise ConfigError(
                "--allow-runtime-lora-updating needs --api-server-count 1, since a call reaches "
                "only one process. Name the adapters with --lora-modules instead."
            )
