"""`rollout-engine serve`: take the port, load the model, and serve until a signal comes."""

import argparse
import asyncio
import gc
import os
import resource
import signal
import socket
import sys
import warnings
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from rollout_engine.cli.arguments import SERVED_ENGINE, SERVER, given
from rollout_engine.cli.engines import open_engine
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.render import harmless
from rollout_engine.config import EngineConfig
from rollout_engine.errors import PromptWarning, RolloutEngineError, needing_extra
from rollout_engine.server.settings import API_KEY_VARIABLE, ServerSettings

if TYPE_CHECKING:
    from rollout_engine.engine.sync_engine import RolloutEngine


def serve(args: argparse.Namespace) -> None:
    options = given(args, SERVED_ENGINE)
    EngineConfig(**options)  # it validates on construction
    defaults = {"served_model_name": args.model, "api_key": os.environ.get(API_KEY_VARIABLE)}
    settings = ServerSettings.from_keywords(defaults | given(args, SERVER))
    folders = _adapter_folders(args.lora_modules)
    with needing_extra("serve", "rollout-engine serve"):
        from rollout_engine.server.http_server import bind
        from rollout_engine.server.served_adapters import engine_name
        from rollout_engine.server.weight_group import any_group_waits

    _allow_many_connections()
    # They advise whoever wrote the prompt, who is a client and cannot see them.
    warnings.simplefilter("ignore", PromptWarning)
    with bind(settings) as port:
        with redirect_stdout(sys.stderr):  # scripts read the address from standard output
            engine = open_engine(args.model, options, args.hf_overrides, args.replicas)
        with engine:
            for name, folder in folders.items():
                try:
                    engine.load_adapter(engine_name(name, settings.served_model_name), folder)
                except RolloutEngineError as error:
                    raise InputError(f"--lora-modules {name}: {error}") from error
            gc.freeze()  # or each full collection would walk through torch and transformers
            asyncio.run(_serve_until_signalled(engine, settings, port))
            gc.unfreeze()  # or Triton's bindings would report leaks as Python exits
    if any_group_waits():  # a return from torch's C++ while Python exits would abort the process
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _adapter_folders(modules: list[tuple[str, str]]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for name, folder in modules:
        if name in folders:
            raise InputError(f"--lora-modules has the name {name!r} twice")
        if not os.path.isdir(os.path.expanduser(folder)):
            raise InputError(f"--lora-modules {name}: {folder!r} is not a folder")
        folders[name] = folder
    return folders


async def _serve_until_signalled(
    engine: "RolloutEngine", settings: ServerSettings, port: socket.socket
) -> None:
    from rollout_engine.server.control import EngineControl
    from rollout_engine.server.http_server import HttpServer

    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with HttpServer(EngineControl(engine), settings, port) as server:
        name = harmless(settings.served_model_name)
        print(f"rollout-engine: serving {name} at {server.url}", flush=True)
        await signals.get()
        print("rollout-engine: finishing the requests in flight", file=sys.stderr, flush=True)

        async def cut_short() -> None:
            await signals.get()
            await server.service.generation.close()

        second_signal = asyncio.create_task(cut_short())
    second_signal.cancel()


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and many systems start a program with 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
