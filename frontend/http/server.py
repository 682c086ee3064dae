"""The server's life: take the port, serve, drain on a signal, and stop.

While it drains it still listens, so probes and scrapes are answered and new work gets a 503.
"""

import asyncio
import contextlib
import errno
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn
import uvloop

from engine_core.client.core_client import CoreClient
from engine_core.frontend.http.admission import Admission
from engine_core.frontend.http.app import Site, build_app
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.pipeline import Pipeline
from engine_core.frontend.serving.load_watch import LoadWatch
from engine_core.frontend.serving.metrics import Metrics
from engine_core.frontend.serving.options import ModelOptions
from engine_core.frontend.serving.served_model import ServedModel
from engine_core.frontend.serving.service import Service
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s for which proxies and clients commonly keep an idle connection."""

BACKLOG = 4096

FLUSH_SECONDS = 1
"""For the error that ends a request at shutdown to reach its client."""


def serve(
    open_core: Callable[[], CoreClient], options: ServerOptions, model_options: ModelOptions
) -> None:
    """Serve until SIGTERM or SIGINT. Mistakes that need no model are found before it loads."""
    template = model_options.read_chat_template()
    with _bind(options) as listener, contextlib.closing(open_core()) as client:
        name = model_options.names(client.info.model)[0]
        metrics = Metrics(client.info, name, options.log_stats_interval)
        pipeline = Pipeline(client, metrics)
        service = Service(pipeline, ServedModel(pipeline, model_options, template))
        admission = Admission(options.max_num_queued_reqs)
        site = Site(service, admission, LoadWatch(service.driver, metrics), options)
        _allow_many_connections()
        with _explaining(options):
            listener.listen(BACKLOG)
        gc.freeze()  # a full collection would otherwise walk every imported module in mid-stream
        uvloop.run(_Server(site, _url(listener)).serve([listener]))


class _Server(uvicorn.Server):
    """uvicorn's own main loop wakes ten times a second, and stops listening before it drains."""

    def __init__(self, site: Site, url: str) -> None:
        config = uvicorn.Config(
            build_app(site),
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._site = site
        self._url = url
        self._signalled = False

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        yield

    async def main_loop(self) -> None:
        site = self._site
        site.service.driver.watch()
        print(f"Serving {site.service.model.names[0]} on {self._url}", flush=True)
        await site.admission.drained.wait()
        site.service.close()

    def _on_signal(self) -> None:
        if self._signalled:
            self._cut_off()
            return
        self._signalled = True
        timeout = self._site.options.shutdown_timeout
        logger.info("Stopping: requests have %g s to finish. Signal again to end them.", timeout)
        self._site.admission.drain()
        asyncio.get_running_loop().call_later(timeout, self._cut_off)

    def _cut_off(self) -> None:
        self._site.admission.drained.set()
        asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        """uvicorn waits for every connection, and a client may never finish sending or reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _bind(options: ServerOptions) -> socket.socket:
    """It does not listen yet, so a connection is refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    with _explaining(options):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((options.host, options.port))
    return listener


@contextlib.contextmanager
def _explaining(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # the latter for a name that IDNA cannot encode
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        raise ConfigError(
            f"Cannot listen on {options.host}:{options.port}: {error}. "
            + ("Choose another --port." if taken else "Check --host and --port.")
        ) from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """The usual soft limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
