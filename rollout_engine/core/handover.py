"""Hands results to a caller so that Ctrl-C or a cancellation on the way loses none of them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from rollout_engine.core.turns import Turns

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Handover(Generic[_Item]):
    """Ctrl-C that was delayed during a call is raised as the call ends, after its items have left.

    They then go to `undelivered`, and their owner takes them back at its next turn.
    """

    def __init__(self) -> None:
        self.undelivered: list[_Item] = []
        self._last: list[_Item] = []

    def run(
        self, turns: Turns, take: Callable[[list[_Item]], _Result], taken: list[_Item]
    ) -> _Result:
        """`take` removes items from their owner, adds them to `taken`, and gives a result."""
        # Freeing the items takes time, so it is left to the next call, where Ctrl-C is harmless.
        self._last = taken
        own_error: BaseException | None = None
        try:
            with turns.take():
                try:
                    result = take(taken)
                except BaseException as error:
                    own_error = error
                    raise
            return result
        except BaseException as error:
            # There is no call in this block, so Python cannot deliver a second signal in it.
            if error is not own_error:  # or that error is what the caller gets for the items
                self.undelivered += taken
            own_error = None  # its traceback refers to this frame
            raise

    def give_back(self, taken: list[_Item]) -> None:
        """For a result that `run` gave, but that never reached the caller."""
        self.undelivered += taken

    def take_back(self) -> list[_Item]:
        items = self.undelivered[:]
        del self.undelivered[: len(items)]  # another thread may have added more
        return items
