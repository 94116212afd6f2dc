"""A model split over devices of one host. The first rank is the engine's own process."""

import os
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.distributed.parcel import pack
from rollout_engine.distributed.rank import Channel, Rank
from rollout_engine.distributed.sharding import Shard
from rollout_engine.errors import ArgumentError, EngineStateError, RolloutEngineError
from rollout_engine.host import uninterrupted, usable_cores
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.protocol import Memory
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.tensors import StoredTensor
from rollout_engine.runner.backends import choose_backend
from rollout_engine.runner.protocol import Site
from rollout_engine.runner.worker import Worker
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan


def open_worker(config: EngineConfig, blueprint: Blueprint) -> "Worker | TensorParallel":
    return (TensorParallel if config.tensor_parallel_size > 1 else Worker)(config, blueprint)


class TensorParallel:
    """The other ranks do as the first does: it schedules and samples for all."""

    def __init__(self, config: EngineConfig, blueprint: Blueprint) -> None:
        ranks = config.tensor_parallel_size
        shards = [Shard(blueprint, rank, ranks) for rank in range(ranks)]
        threads = max(1, (config.threads or usable_cores()) // ranks)
        configs = [replace(config, device=device, threads=threads) for device in _devices(config)]
        self._failure: str | None = None
        self._followers = [_Follower() for _ in range(1, ranks)]
        folder = tempfile.TemporaryDirectory(prefix="rollout_engine")
        self._stop = weakref.finalize(self, _stop, self._followers, folder)
        try:
            for follower, *task in zip(self._followers, configs[1:], shards[1:], strict=True):
                follower.tell(*task)
            self._first = Rank(configs[0], shards[0])
            site = Site.tightest([self._first.site, *(f.answer() for f in self._followers)])
            self._all("meet", os.path.join(folder.name, "rendezvous"))
        except BaseException:
            self._stop()
            raise
        self.site = replace(site, room=site.room.shared_by(ranks) if _on_host(site) else site.room)

    def write(self, name: str, stored: StoredTensor, round_vectors: bool) -> None:
        label, contents = pack(name, stored, round_vectors, self.site.device)
        with self._together("receive", label):
            self._first.receive(label, contents)

    def start(self, limits: Limits, context: int, banned: Ints) -> None:
        self._all("start", limits, context, banned)

    def run(self, plan: StepPlan) -> Samples:
        with self._together("run", plan.forward_only()):
            return self._first.run(plan)

    def release(self, memory: Memory) -> None:
        self._all("release", memory)

    def reserve(self, memory: Memory) -> None:
        self._all("reserve", memory)

    def close(self) -> None:
        self._stop()

    def _all(self, method: str, *arguments: Any) -> None:
        with self._together(method, *arguments):
            getattr(self._first, method)(*arguments)

    @contextmanager
    def _together(self, method: str, *arguments: Any) -> Iterator[None]:
        """Ranks that have fallen out of step cannot meet again, so any error is final."""
        if self._failure:
            raise EngineStateError(self._failure)
        with uninterrupted():
            try:
                for follower in self._followers:
                    follower.tell(method, arguments)
                yield
                for follower in self._followers:
                    follower.answer()
            except BaseException as error:
                cause = next(filter(None, (f.last_words() for f in self._followers)), error)
                self._failure = f"a tensor-parallel rank failed ({cause!r}); make a new engine"
                self._stop()
                raise EngineStateError(self._failure) from error


class _Follower:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", Rank.__module__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the first rank to handle
            )
        self._connection = Channel(ours.detach())

    def tell(self, *message: Any) -> None:
        self._connection.send(message)

    def answer(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise EngineStateError(f"a rank's process ended with status {status}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def last_words(self) -> Exception | None:
        try:
            if self._connection.poll():
                self.answer()
        except (RolloutEngineError, RuntimeError, MemoryError) as error:
            return error
        return None

    def stop(self) -> None:
        self._connection.close()
        self._process.kill()  # it has nothing to save, and may be waiting in a collective
        self._process.wait()


def _stop(followers: list[_Follower], folder: "tempfile.TemporaryDirectory[str]") -> None:
    for follower in followers:
        follower.stop()
    folder.cleanup()


def _on_host(site: Site) -> bool:
    return site.device.type == "cpu"


def _devices(config: EngineConfig) -> list[str]:
    """The given GPU and those after it."""
    ranks, first = config.tensor_parallel_size, torch.device(choose_backend(config)[1])
    if first.type == "cpu":
        return ["cpu"] * ranks
    if first.index + ranks > (count := torch.cuda.device_count()):
        raise ArgumentError(
            f"tensor_parallel_size={ranks} needs the GPUs from {first} to "
            f"cuda:{first.index + ranks - 1}, but the last is cuda:{count - 1}"
        )
    return [f"cuda:{first.index + rank}" for rank in range(ranks)]
