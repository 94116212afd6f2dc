"""Where the ranks find each other, to make their process group."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from torch import distributed

TIMEOUT = timedelta(hours=1)  # longer than `RankMonitor` waits, so that it reports first

_c10d: Any = distributed


class Rendezvous(Protocol):
    def open_store(self, ranks: int) -> Any: ...

    def address_of(self, rank: int) -> str:
        """On which gloo listens. NCCL chooses its own."""


@dataclass(frozen=True)
class FileRendezvous:
    """For ranks on one host."""

    path: str

    def open_store(self, ranks: int) -> Any:
        return _c10d.FileStore(self.path, ranks)

    def address_of(self, rank: int) -> str:
        return "127.0.0.1"


@dataclass(frozen=True)
class TcpRendezvous:
    """The first rank's process serves a store at `port`."""

    addresses: tuple[str, ...]  # of each rank's node
    port: int

    def open_store(self, ranks: int) -> Any:
        return _c10d.TCPStore(self.addresses[0], self.port, timeout=TIMEOUT)

    def address_of(self, rank: int) -> str:
        return self.addresses[rank]
