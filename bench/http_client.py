"""`rollout-engine serve` in a process of its own, and a light client for it.

The client shares the cores with the server, so it does little more than parse HTTP.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import h11

HOST = "127.0.0.1"


class Server(NamedTuple):
    pid: int
    port: int


@contextmanager
def served(model: str, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "rollout_engine.cli", "serve", "--model", model, "--port=0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise SystemExit("the server did not start")
            yield Server(process.pid, int(line.rpartition(":")[2]))
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(f"the server ended with code {process.returncode}")


class Connection:
    """One request at a time. A second answer to a request would break the next one."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._protocol = h11.Connection(h11.CLIENT)

    @classmethod
    async def open(cls, port: int) -> "Connection":
        return cls(*await asyncio.open_connection(HOST, port))

    def send(self, path: str, body: Any = None) -> None:
        """A POST, or a GET if there is no body."""
        data = b"" if body is None else json.dumps(body).encode()
        headers = {"host": HOST, "content-type": "application/json", "content-length": len(data)}
        head = h11.Request(
            method="POST" if data else "GET",
            target=path,
            headers=[(name, str(value)) for name, value in headers.items()],
        )
        events = head, h11.Data(data), h11.EndOfMessage()
        self._writer.write(b"".join(self._protocol.send(event) or b"" for event in events))

    async def receive(self) -> tuple[int, bytes]:
        status, parts = 0, []
        while not isinstance(event := self._protocol.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._protocol.receive_data(await self._reader.read(2**16))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                parts.append(event.data)
            else:
                raise ConnectionError("the server closed the connection without an answer")
        self._protocol.start_next_cycle()
        return status, b"".join(parts)

    async def call(self, path: str, body: Any = None) -> bytes:
        """An answer that must be a success."""
        self.send(path, body)
        status, answer = await self.receive()
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer.decode()}")
        return answer

    def close(self) -> None:
        self._writer.close()


async def call_once(port: int, path: str, body: Any = None) -> bytes:
    connection = await Connection.open(port)
    try:
        return await connection.call(path, body)
    finally:
        connection.close()


async def read_metrics(port: int) -> dict[str, float]:
    """By name. Of a metric with several sets of labels, the last."""
    lines = (await call_once(port, "/metrics")).decode().splitlines()
    return {line.partition("{")[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}
