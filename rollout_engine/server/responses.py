"""Answers in JSON or as server-sent events, and the watch for a client that has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from rollout_engine.server.errors import ApiError, ClientDisconnectedError

_T = TypeVar("_T")

# ASCII, so that a lone surrogate in an echoed field cannot fail the answer.
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """A route that returned a dict would have FastAPI walk over every token in Python."""
    return Response(_to_json(content), status, headers, "application/json")


def choices_response(content: Mapping[str, Any] | list[Any]) -> Response:
    """Encodes `choices`, or a list, item by item, since the encoder holds the GIL as it runs."""

    def listed(items: list[Any]) -> str:
        return f"[{','.join(_to_json(item) for item in items)}]"

    if isinstance(content, list):
        return Response(listed(content), media_type="application/json")
    fields = (
        f"{_to_json(name)}:{(listed if name == 'choices' else _to_json)(value)}"
        for name, value in content.items()
    )
    return Response("{" + ",".join(fields) + "}", media_type="application/json")


def encode_events(events: Iterable[Any]) -> bytes:
    return "".join(f"data: {_to_json(event)}\n\n" for event in events).encode()


def error_response(error: Exception) -> Response:
    known = ApiError.of(error)
    return json_response(known.body(), known.status, known.headers)


async def until_disconnected(receive: Receive, work: Awaitable[_T]) -> _T:
    """Cancels the work if the client leaves. The request's body must have been read."""
    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    watch.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if watch.done():
            raise ClientDisconnectedError from None
        raise
    finally:
        watch.cancel()


class EventStream(Response):
    """Sends each batch from `encode_events` in one write, and then `[DONE]`.

    The status waits for the first batch, so an error before that is an ordinary error response.
    """

    def __init__(self, batches: AsyncGenerator[bytes, None]) -> None:
        self._batches = batches
        self.background = None
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnected(receive, self._send_batches(send))
        await send(_body(b"data: [DONE]\n\n", more=False))

    async def _send_batches(self, send: Send) -> None:
        try:
            async with aclosing(self._batches):
                async for batch in self._batches:
                    await self._send(send, batch)
                    # Neither side waits while there is a backlog, and others must have their turn.
                    await asyncio.sleep(0)
        except Exception as error:
            if not self._started:
                raise
            await self._send(send, encode_events([ApiError.of(error).body()]))

    async def _send(self, send: Send, data: bytes) -> None:
        if not self._started:
            self._started = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        if data:
            await send(_body(data, more=True))


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
