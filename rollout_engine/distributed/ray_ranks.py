"""Tensor-parallel ranks on several nodes of a Ray cluster.

Commands go through Ray, so no rank opens a port for them. Tensors go through the process group.
"""

import pickle
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import distributed

from rollout_engine.config import EngineConfig
from rollout_engine.distributed.placement import OnThisHost, Placement
from rollout_engine.distributed.rank import Follower
from rollout_engine.distributed.rank_process import RankFailure, RankHandle
from rollout_engine.distributed.rendezvous import Rendezvous, TcpRendezvous
from rollout_engine.worker.backends import choose_backend


class Place(NamedTuple):
    """What a trainer's worker or a placement group has reserved for one rank."""

    node: str
    gpu: str | None

    @classmethod
    def here(cls) -> "Place":
        context = ray.get_runtime_context()
        return cls(context.get_node_id(), next(iter(context.get_accelerator_ids()["GPU"]), None))


def options_at(places: Sequence[Place], rank: int) -> dict[str, Any]:
    """Of a rank's actor, which reserves nothing. For NVLink, it sees its neighbours' GPUs too."""
    node = places[rank].node
    variables = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(p.gpu for p in places if p.node == node and p.gpu),
    }
    return {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        "runtime_env": {"env_vars": variables},
    }


def placement_at(places: Sequence[Place]) -> Placement:
    """For an engine in an actor that has the first rank's `options_at`."""
    return AcrossNodes(places) if len({place.node for place in places}) > 1 else OnThisHost()


class AcrossNodes:
    """The ranks after the first are actors, which end with the first rank's process."""

    spans_nodes = True

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places

    def devices(self, config: EngineConfig) -> list[str]:
        nodes = [place.node for place in self._places]
        if choose_backend(config)[1] == "cpu":
            return ["cpu"] * len(nodes)
        return [f"cuda:{nodes[:rank].count(node)}" for rank, node in enumerate(nodes)]

    def start(self, rank: int) -> RankHandle:
        actors = ray.remote(_RankActor).options(**options_at(self._places, rank))
        return _ActorHandle(rank, actors.remote(rank))

    @contextmanager
    def rendezvous(self) -> Iterator[Rendezvous]:
        known = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        addresses = tuple(known[place.node] for place in self._places)
        host = addresses[0]
        # Without a socket of ours, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        c10d: Any = distributed
        store = c10d.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        yield TcpRendezvous(addresses, store.port)


class _RankActor:
    """Messages are packed, because the arrays that Ray delivers are read-only."""

    def __init__(self, rank: int) -> None:
        self._rank, self._follower = rank, Follower()

    def answer(self, message: bytes) -> bytes | RankFailure:
        try:
            return pickle.dumps(self._follower.answer(pickle.loads(message)))
        except Exception as error:
            return RankFailure.of(self._rank, error)


class _ActorHandle:
    """A `RankHandle`. It learns of a death from the command that is then under way, or the next."""

    stopped = False

    def __init__(self, rank: int, actor: Any) -> None:
        self.rank, self._actor = rank, actor
        self.errors, self._until_it_fails = Pipe(duplex=False)
        self._answers: SimpleQueue[bytes | None] = SimpleQueue()

    def send(self, message: Any) -> None:
        call = self._actor.answer.remote(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        call.future().add_done_callback(self._take)

    def receive(self) -> Any:
        if (answer := self._answers.get()) is None:
            raise EOFError(f"rank {self.rank} was killed")
        return pickle.loads(answer)

    def failure(self) -> RankFailure:
        return self._failure

    def kill(self) -> None:
        self._answers.put(None)
        if ray.is_initialized():
            with suppress(ValueError):  # Ray was shut down, and started again
                ray.kill(self._actor)

    def close(self, seconds: float) -> None:
        self.errors.close()

    def _take(self, call: "Future[bytes | RankFailure]") -> None:
        """On a thread of Ray's."""
        error = call.exception()
        answer = RankFailure(f"rank {self.rank}: {error}") if error else call.result()
        if isinstance(answer, RankFailure):
            self._failure = answer
            self._until_it_fails.close()
        else:
            self._answers.put(answer)
