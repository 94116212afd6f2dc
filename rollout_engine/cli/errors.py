"""The command line's own error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rollout_engine.errors import RolloutEngineError


class InputError(RolloutEngineError, ValueError):
    """A prompt file, prompt or destination that cannot be used."""


@contextmanager
def writing(name: str) -> Iterator[None]:
    """Blames a failed write on the name that the user knows, and not on a scratch file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from error
