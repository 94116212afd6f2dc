"""What every request passes before it reaches a route: who may ask, and how much."""

import base64
import hmac
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout_engine.server.errors import ApiError, ClientDisconnectedError, queue_full
from rollout_engine.server.responses import error_response
from rollout_engine.server.settings import ServerSettings, is_loopback

_FORM_TYPES = ("text/plain", "multipart/form-data")


class Guard:
    """ASGI middleware. It also answers for any exception that a route raises."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings
        self._queued_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if self._settings.api_key is None:
                self._refuse_web_pages(headers)
            elif scope["path"] != "/health":
                _check_key(headers, self._settings.api_key)
            self._check_size(int(headers.get("content-length", 0)))
            with self._limited(receive) as limited:
                await self._app(scope, limited, send)
        except ClientDisconnectedError:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)

    def _refuse_web_pages(self, headers: Headers) -> None:
        """A page in the operator's browser reaches the loopback address too."""
        host = headers.get("host", "")
        # A page whose own name was pointed at this address sends that name.
        if not self._settings.allow_unauthenticated and not _names_loopback(host):
            raise ApiError(403, f"the Host {host[:80]!r} is not a loopback address; set an API key")
        # Browsers send Origin with every POST, and Sec-Fetch-Site with the GET of an image too.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a request with a web page's Origin needs a server with an API key")
        # A form can send these without asking first. Its third type is also curl's default.
        if headers.get("content-type", "").lower().startswith(_FORM_TYPES):
            raise ApiError(415, "the Content-Type must be application/json")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"the body exceeds the limit of {limit:,} bytes (max_body_bytes)")

    @contextmanager
    def _limited(self, receive: Receive) -> Iterator[Receive]:
        """Counts a body as it comes, since a chunked one does not say how long it is."""
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            if size := len(message.get("body", b"")):
                received += size
                self._queued_bytes += size
                self._check_size(received)
                if self._queued_bytes > (limit := self._settings.max_queued_bytes):
                    raise queue_full(f"{limit:,} bytes of bodies (max_queued_bytes)")
            return message

        try:
            yield limited
        finally:
            self._queued_bytes -= received


def _check_key(headers: Headers, key: str) -> None:
    if not hmac.compare_digest(_given_key(headers.get("authorization", "")), key.encode()):
        raise ApiError(
            401,
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _given_key(authorization: str) -> bytes:
    scheme, _, credentials = authorization.encode().partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    # A client that has no option for a key can still put one in its URL, as the password.
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


def _names_loopback(host: str) -> bool:
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
