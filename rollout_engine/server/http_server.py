"""Runs the application on uvicorn, in the caller's event loop."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from rollout_engine.errors import ArgumentError
from rollout_engine.server.app import create_app
from rollout_engine.server.control import EngineControl
from rollout_engine.server.service import Service
from rollout_engine.server.settings import ServerSettings

_BACKLOG = 8192  # a trainer opens a connection for each rollout of a step, all at once
# Longer than clients keep an idle connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 620
_LAST_WRITES_SECONDS = 5  # after the drain, for answers that their clients are slow to read
_POLL_SECONDS = 0.02


def bind(settings: ServerSettings) -> socket.socket:
    """Takes the port. Connections wait there until a server starts on it."""
    host = "127.0.0.1" if settings.host.lower() == "localhost" else settings.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, settings.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ArgumentError(f"cannot listen on {host} at port {settings.port}: {reason}") from None
    # Connections inherit it. Without it, a small write can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpServer:
    """It handles no signal, and leaves the engine open. Also an `async with` block."""

    def __init__(
        self,
        control: EngineControl,
        settings: ServerSettings,
        listener: socket.socket | None = None,
    ) -> None:
        app = create_app(control, settings)
        self.service: Service = app.state.service
        self._listener = listener or bind(settings)
        self.host, self.port = self._listener.getsockname()[:2]
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)
        self._serving: asyncio.Task[None] | None = None

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._uvicorn.serve([self._listener]))
        while not self._uvicorn.started:
            if (await asyncio.wait([self._serving], timeout=_POLL_SECONDS))[0]:
                return self._serving.result()

    async def stop(self) -> None:
        """Takes no new request, and lets those in flight finish for up to `drain_seconds`.

        The rest get a 503. They get it at once if the engine is paused or asleep, since no request
        can come any more to change that.
        """
        if self._serving is None:
            return self._listener.close()
        service, control = self.service, self.service.control
        self._uvicorn.should_exit = True
        deadline = time.monotonic() + service.settings.drain_seconds
        while not (self._serving.done() or control.paused or control.engine.asleep):
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await service.generation.close()
        if (await asyncio.wait([self._serving], timeout=_LAST_WRITES_SECONDS))[1]:
            self._uvicorn.force_exit = True
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
        await self._serving

    async def __aenter__(self) -> "HttpServer":
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever owns the process."""
        yield
