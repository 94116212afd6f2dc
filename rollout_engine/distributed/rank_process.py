"""The process of a tensor-parallel rank other than the first, as the first sees it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from rollout_engine.errors import ArgumentError, CheckpointError, EngineStateError

_PROGRAM = "rollout_engine.distributed.rank"
_STATUS_SECONDS = 2.0  # a process closes its sockets a moment before it has a status
_STOPPED = os.WSTOPPED | os.WNOHANG | os.WNOWAIT


@dataclass(frozen=True)
class RankFailure:
    """Only text: an exception's frames would keep the rank's memory and graphs alive."""

    cause: str
    traceback: str = ""
    refusal: type[Exception] | None = None  # of the options or the model, which the user can change

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "RankFailure":
        refusal = next((t for t in (ArgumentError, CheckpointError) if isinstance(error, t)), None)
        cause = f"rank {rank}: {type(error).__name__}: {error}"
        return cls(cause, "".join(traceback.format_exception(error)), refusal)

    def error(self, opening: bool = False) -> Exception:
        error: Exception = EngineStateError(
            f"a tensor-parallel rank failed ({self.cause}); make a new engine"
        )
        if opening and self.refusal:
            error = self.refusal(self.cause)
        if self.traceback:
            error.__cause__ = RankTraceback(f"\n{self.traceback}")
        return error


class RankTraceback(Exception):
    """Shows where a rank failed."""


class Channel(Connection):
    """Sends tensors by value. `Connection` would share their memory, which needs a common key."""

    def send(self, message: Any) -> None:
        self.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


class RankHandle(Protocol):
    """The rank answers each message that it is sent. The first has its options and its shard."""

    rank: int

    @property
    def errors(self) -> Connection:
        """It becomes readable only when the rank fails or dies."""

    @property
    def stopped(self) -> bool:
        """By a signal such as SIGSTOP."""

    def send(self, message: Any) -> None: ...

    def receive(self) -> Any:
        """After a failure, it waits until `kill`, and then raises."""

    def failure(self) -> RankFailure:
        """Once `errors` is readable."""

    def kill(self) -> None:
        """It has nothing to save, and may be waiting in a collective."""

    def close(self, seconds: float) -> None:
        """After `kill`. It may wait so long for the process to end."""


class RankProcess:
    """A `RankHandle` for a child process. The system kills it when the thread that made it ends."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        (commands, its_commands), (errors, its_errors) = socket.socketpair(), socket.socketpair()
        with commands, its_commands, errors, its_errors:
            sockets = its_commands.fileno(), its_errors.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-m", _PROGRAM, *map(str, (rank, os.getpid(), *sockets))],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=sockets,
                start_new_session=True,  # Ctrl-C is for the first rank to handle
            )
            self._commands, self.errors = Channel(commands.detach()), Channel(errors.detach())

    @property
    def stopped(self) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self._process.pid, _STOPPED))
        except ChildProcessError:  # it has ended
            return False

    def send(self, message: Any) -> None:
        self._commands.send(message)

    def receive(self) -> Any:
        return self._commands.recv()

    def failure(self) -> RankFailure:
        with suppress(EOFError, OSError):
            reported: RankFailure = self.errors.recv()
            return reported
        self._wait(_STATUS_SECONDS)
        status = self._process.returncode
        if status is None:
            how = "is ending"
        elif status < 0:
            how = f"was ended by signal {-status}, {signal.strsignal(-status)}"
        else:
            how = f"ended with status {status}"
        return RankFailure(f"rank {self.rank}: its process {how}")

    def kill(self) -> None:
        self._process.kill()

    def close(self, seconds: float) -> None:
        self._wait(seconds)
        self._commands.close()
        self.errors.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
