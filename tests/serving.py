"""A real server on a loopback port, with its event loop in a thread."""

import asyncio
import threading
import time
from contextlib import contextmanager

import httpx

from rollout_engine.server.control import EngineControl
from rollout_engine.server.http_server import HttpServer
from rollout_engine.server.settings import ServerSettings

MODEL = "tiny"


class Served:
    """`engine` is the blocking one, for the library call that a reply must equal."""

    def __init__(self, engine, server, loop):
        self.engine, self.server, self._loop = engine, server, loop
        self.url, self.port, self.control = server.url, server.port, server.service.control
        self._key = server.service.settings.api_key
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # Nothing here uses TLS, and loading its certificates is slow.
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    def run(self, coroutine):
        """Awaits it in the server's loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def post(self, path, **body):
        """The JSON of an answer that must be a success."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        """The `error` of an answer that must have this status."""
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def openai(self, **options):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        options = {"api_key": self._key or "none", "max_retries": 0, "http_client": http} | options
        return openai.OpenAI(base_url=f"{self.url}/v1", **options)


@contextmanager
def serving(engine, **settings):
    """Serves a RolloutEngine, which stays open afterwards."""
    settings = ServerSettings(**{"served_model_name": MODEL, "port": 0} | settings)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    served = Served(engine, HttpServer(EngineControl(engine), settings), loop)
    try:
        served.run(served.server.start())
        yield served
    finally:
        served.http.close()
        served.run(served.server.stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
