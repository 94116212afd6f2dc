"""One weight update, whole or not at all."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import Module

from rollout_engine.core.state import State
from rollout_engine.errors import NarrowingWarning, WeightError, warn
from rollout_engine.interrupts import interruptible, uninterrupted
from rollout_engine.kernels.dtypes import dtype_name
from rollout_engine.models.intake import Intake
from rollout_engine.profiling import phase
from rollout_engine.validation import boolean, integer, wrong_type

logger = logging.getLogger(__name__)

WeightSource: TypeAlias = Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class UpdateOptions:
    version: int | None
    staged: bool
    keep_kv: bool
    peft_config: Any

    def __post_init__(self) -> None:
        if self.version is not None:
            object.__setattr__(self, "version", integer("version", self.version, 0, 2**62))
        boolean("staged", self.staged)
        boolean("keep_kv", self.keep_kv)


class WeightUpdate:
    """Takes tensors with `add`, and serves them after `commit`. Any error ends it.

    As a context manager, it commits at the end of the block, or aborts on an exception.
    """

    def __init__(
        self,
        state: State,
        options: UpdateOptions,
        turn: Callable[[], AbstractContextManager[None]],
    ) -> None:
        state.check_open()
        self._state = state
        self._options = options
        self._turn = turn
        self._intake: Intake | None = Intake(state.blueprint, options.peft_config)
        self._committed = self._given_up = False
        self._in_place = False
        self._started = time.perf_counter()

    def add(self, name: str, tensor: Tensor) -> None:
        """The tensor is the caller's again when this returns."""
        if self._options.staged:
            # Without the turn, so that other threads generate while the weights arrive.
            with self._attempt() as intake, phase("stage weights"):
                intake.stage(name, tensor)
            return
        with self._turn(), self._attempt() as intake, phase("write weights"):
            self._claim_weights()
            holder = self._state.holder
            intake.write(name, tensor, holder.write, holder.site.device)

    def commit(self) -> int:
        """Returns the new version."""
        state, version = self._state, self._options.version
        with self._turn(), self._attempt() as intake, phase("write weights"):
            intake.finish()
            self._warn_once_of_narrowing(intake)
            writes = deque(intake.remaining_writes(state.auto_dtype))
            version = state.loop.version + 1 if version is None else version
            self._claim_weights()
            while writes:  # each is let go as it is written, to bound the memory
                state.holder.write(*writes.popleft())
            state.holder.flush()
            state.finish_writing(version, self._options.keep_kv)
            self._committed, self._intake = True, None
        logger.info(
            "weights at version %d after %.3f s", version, time.perf_counter() - self._started
        )
        return version

    def abort(self) -> None:
        """Harmless after the update has ended."""
        self._given_up = True
        self._end()

    def __enter__(self) -> "WeightUpdate":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self.abort()
        elif not (self._committed or self._given_up):
            self.commit()

    @contextmanager
    def _attempt(self) -> Iterator[Intake]:
        if self._intake is None:
            outcome = "been committed" if self._committed else "failed or been aborted"
            raise WeightError(f"this update has {outcome}; begin another")
        try:
            yield self._intake
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._intake = None
        self._state.abandon_writing(self)

    def _claim_weights(self) -> None:
        if not self._in_place:
            self._state.start_writing(self)
            self._in_place = True
        elif self._state.writer is not self:
            raise WeightError("another update, sleep(level=2) or close() has displaced this one")

    def _warn_once_of_narrowing(self, intake: Intake) -> None:
        state = self._state
        if state.auto_dtype and not state.warned_of_narrowing and intake.narrows:
            dtype = dtype_name(state.blueprint.dtype)
            state.warned_of_narrowing = True
            warn(
                f"the new weights are rounded to {dtype}, the type that the engine was loaded in, "
                "so small training steps can vanish. Make the engine with dtype='float32' to keep "
                f"them, or with dtype={dtype!r} to accept this",
                NarrowingWarning,
            )


def update_weights(state: State, source: WeightSource, options: UpdateOptions) -> int:
    if isinstance(source, Module | Mapping):
        update = WeightUpdate(state, options, state.turns.take)
        with update._attempt() as intake:
            intake.view(source)
        return update.commit()
    if isinstance(source, str | bytes | Tensor) or not isinstance(source, Iterable):
        raise wrong_type("source", "a module, a mapping or an iterable of (name, tensor)", source)
    if options.staged:
        return _pull(source, WeightUpdate(state, options, state.turns.take))
    with state.turns.take():  # throughout, so that other threads wait instead of being refused
        return _pull(source, WeightUpdate(state, options, uninterrupted))


def split_pair(pair: Any) -> tuple[str, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise wrong_type("each item of source", "a pair (name, tensor)", pair)
    return pair[0], pair[1]


def _pull(pairs: Iterable[Any], update: WeightUpdate) -> int:
    with update:
        with interruptible():
            for pair in pairs:
                update.add(*split_pair(pair))
        return update.commit()
