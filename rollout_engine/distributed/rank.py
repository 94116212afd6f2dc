"""One tensor-parallel rank. All but the first are this module, run as a program."""

import pickle
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from rollout_engine.config import EngineConfig
from rollout_engine.distributed.collectives import Collectives
from rollout_engine.distributed.parcel import Label, as_stored
from rollout_engine.distributed.sharding import Shard
from rollout_engine.runner.worker import Worker


class Rank(Worker):
    def __init__(self, config: EngineConfig, shard: Shard) -> None:
        self._shard = shard
        self._peers = Collectives(shard.rank, shard.ranks)
        super().__init__(config, shard.blueprint, self._peers)

    def meet(self, rendezvous: str) -> None:
        self._peers.connect(rendezvous, self.site.device)

    def receive(self, label: Label, contents: list[Tensor] | None = None) -> None:
        """A whole tensor, whose `contents` the first rank has. Each keeps its own part."""
        contents = contents or label.empty(self.site.device)
        for part in contents:
            self._peers.broadcast(part)
        for name, own in self._shard.parts(label.name, label.unpack(contents)).items():
            self.write(name, as_stored(name, own), label.round_vectors)


class Channel(Connection):
    """Sends tensors by value. `Connection` would share their memory, which needs a common key."""

    def send(self, message: Any) -> None:
        self.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def follow(first: Channel) -> None:
    """Answers each of the first rank's commands with a result or an error, until it hangs up."""
    try:
        config, shard = first.recv()
        if config.device != "cpu":
            torch.cuda.set_device(config.device)
        torch.set_num_threads(config.threads)
        rank = Rank(config, shard)
        answer: Any = rank.site
        while True:
            first.send(answer)
            method, arguments = first.recv()
            getattr(rank, method)(*arguments)
            answer = None
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        first.send(error)


if __name__ == "__main__":
    follow(Channel(int(sys.argv[1])))
