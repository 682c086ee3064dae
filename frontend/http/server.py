"""The server's life: listen, serve, drain on a signal, and stop.

While it drains it still listens, so probes and scrapes are answered and new work gets a 503.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import uvicorn
import uvloop
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from engine_core.frontend.api.models import Models
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.http import port
from engine_core.frontend.http.admission import Admission, Uploads
from engine_core.frontend.http.app import AppState, build_app
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.http.protocol import UNREAD_SECONDS, BoundedProtocol
from engine_core.frontend.telemetry.metrics import Metrics, ModelStatLogger, ThroughputLog

logger = logging.getLogger(__name__)

IDLE_SECONDS = 75
"""Longer than the 60 s for which proxies and clients commonly keep an idle connection."""

FLUSH_SECONDS = 1
"""For the error that ends a request at shutdown to reach its client."""


def serve(listener: socket.socket, opened: list[OpenedModel], options: ServerOptions) -> None:
    """Serve until SIGTERM or SIGINT."""
    state = open_app_state(opened, options)
    announce = partial(port.announce, listener, options, [model.names[0] for model in opened])
    Server(state, listener, announce).run_until_stopped()


def open_app_state(
    opened: list[OpenedModel], options: ServerOptions, shared_folder: Path | None = None
) -> AppState:
    """`shared_folder` holds what several server processes have in common."""

    def stat_logger(model: OpenedModel) -> ModelStatLogger:
        name, interval = model.names[0], options.log_stats_interval
        prefix = f"{name}: " if len(opened) > 1 else ""
        log = ThroughputLog(interval, prefix, model.client.cores) if interval else None
        return ModelStatLogger(metrics, name, model.client.cores, log)

    metrics = Metrics(metrics_folder(shared_folder) if shared_folder else None)
    store_path = shared_folder / "responses.sqlite" if shared_folder else None
    store = ResponseStore(
        options.responses_store_bytes, options.responses_store_seconds, store_path
    )
    models = Models(opened, store, stat_logger)
    admission = Admission(options.max_num_queued_reqs, models.catalog.models)
    return AppState(models, admission, Uploads(options.max_body_bytes), metrics, options)


def metrics_folder(shared_folder: Path) -> Path:
    return shared_folder / "metrics"


def log_stopping(options: ServerOptions) -> None:
    timeout = options.shutdown_delay + options.shutdown_timeout
    logger.info("Stopping: requests have %g s to finish. Signal again to end them.", timeout)


class Server(uvicorn.Server):
    """uvicorn's server with a main loop of our own. The original wakes ten times a second, and
    stops listening before it drains."""

    def __init__(
        self, state: AppState, listener: socket.socket, on_ready: Callable[[], object]
    ) -> None:
        config = uvicorn.Config(
            build_app(state, listener.getsockname()[0]),
            http=BoundedProtocol,
            ws=WebSocketsSansIOProtocol,  # not by name, so that it is imported while the cores load
            ws_max_size=state.options.max_body_bytes,
            ws_ping_timeout=UNREAD_SECONDS,
            ws_per_message_deflate=False,  # it would compress on the event loop
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=port.BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
        )
        config.load()
        config.ssl = port.tls_context(state.options)
        super().__init__(config)
        self._state = state
        self._listener = listener
        self._on_ready = on_ready
        self._signalled = False

    def run_until_stopped(self) -> None:
        _allow_many_connections()
        port.listen(self._listener, self._state.options)
        gc.freeze()  # a full collection would otherwise walk every imported module in mid-stream
        uvloop.run(self.serve([self._listener]))

    def signal_handlers(self) -> dict[int, Callable[[], None]]:
        return dict.fromkeys((signal.SIGTERM, signal.SIGINT), self._on_signal)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number, handler in self.signal_handlers().items():
            asyncio.get_running_loop().add_signal_handler(number, handler)
        yield

    async def main_loop(self) -> None:
        state = self._state
        state.models.watch()
        self._on_ready()
        await state.admission.drained.wait()
        state.models.close()

    def _on_signal(self) -> None:
        if self._signalled:
            self._cut_off()
        else:
            self._signalled = True
            log_stopping(self._state.options)
            self._drain()

    def _drain(self) -> None:
        """Begin to shut down. Answers now close their connections, since a load balancer does not
        move open ones. Requests are still admitted for `shutdown_delay`, while it learns to send
        them elsewhere."""
        self._state.admission.leaving = True
        self.server_state.default_headers.append((b"connection", b"close"))
        if delay := self._state.options.shutdown_delay:
            asyncio.get_running_loop().call_later(delay, self._shed_connections)
        else:
            self._stop_admitting()

    def _shed_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, BoundedProtocol):  # a WebSocket would lose its answer
                connection.shutdown()  # at once if it is idle, and else after its answer
        self._stop_admitting()

    def _stop_admitting(self) -> None:
        self._state.admission.drain()
        asyncio.get_running_loop().call_later(self._state.options.shutdown_timeout, self._cut_off)

    def _cut_off(self) -> None:
        self._state.admission.drained.set()
        asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        """Drop every connection. uvicorn would wait for them, and a client may never finish sending
        or reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _allow_many_connections() -> None:
    """Raise the soft limit on open files, which is usually only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
