"""What an engine is made of, and whether it can generate now."""

import logging
import weakref

from rollout_engine.core.collector import Collector
from rollout_engine.core.loop import Loop
from rollout_engine.core.tickets import Tickets
from rollout_engine.core.turns import Turns
from rollout_engine.errors import EngineStateError
from rollout_engine.kernels.dtypes import dtype_name
from rollout_engine.models.base_weights import BaseWeights
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.profiling import phase
from rollout_engine.runner.protocol import Holder
from rollout_engine.runner.worker import Worker
from rollout_engine.scheduling.limits import Limits

logger = logging.getLogger(__name__)

_DROPPED = "sleep(level=2) dropped the weights"
_INCOMPLETE = "an update that was written in place did not complete"


class State:
    """Whoever changes any of it holds the turn."""

    def __init__(
        self,
        blueprint: Blueprint,
        holder: Holder,
        loop: Loop,
        limits: Limits,
        auto_dtype: bool,
        base_weights: BaseWeights,
    ) -> None:
        self.turns = Turns(isinstance(holder, Worker) and holder.site.device.type == "cpu")
        self.loop = loop
        self.tickets = Tickets(loop)
        self.collector = Collector(loop, limits.max_running)
        self.auto_dtype = auto_dtype
        self.warned_of_narrowing = False
        self.base_weights = base_weights
        self.asleep = False
        self._holder: Holder | None = holder
        self.set_blueprint(blueprint)
        self._no_weights: str | None = None  # why, if there are none to serve
        self._no_weights_before_writer: str | None = None
        self._writer: weakref.ref[object] | None = None  # weak: an abandoned update has failed

    @property
    def holder(self) -> Holder:
        self.check_open()
        assert self._holder
        return self._holder

    @property
    def writer(self) -> object:
        """The update that is writing in place, or None."""
        return self._writer and self._writer()

    @property
    def obstacle(self) -> str | None:
        """Why the engine cannot take a step now."""
        if self._holder is None:
            return "the engine is closed"
        if self.writer:
            return "an update is being written in place; commit it first"
        if self._no_weights:
            then = ", then wake()" if self.asleep else ""
            state = "is asleep and has" if self.asleep else "has"
            return f"the engine {state} no weights: {self._no_weights}. Call update_weights{then}"
        return "the engine is asleep; call wake()" if self.asleep else None

    def set_blueprint(self, blueprint: Blueprint) -> None:
        """Records how the holder stores the weights."""
        self.blueprint = blueprint
        kv_dtype = self.holder.site.kv_dtype
        self.loop.dtypes = dtype_name(blueprint.dtype), dtype_name(kv_dtype), self.auto_dtype

    def check_open(self) -> None:
        self.turns.check_process()
        if self._holder is None:
            raise EngineStateError(self.obstacle)

    def check_ready(self) -> None:
        if obstacle := self.obstacle:
            raise EngineStateError(obstacle)

    def start_writing(self, writer: object) -> None:
        """From here until `finish_writing`, nothing is generated. Displaces an earlier writer."""
        holder = self.holder
        self._settle()
        self._writer = weakref.ref(writer)
        self._no_weights_before_writer, self._no_weights = self._no_weights, _INCOMPLETE
        holder.reserve("weights")

    def finish_writing(self, version: int, keep_kv: bool) -> None:
        self.collector.prepare_for(version)
        self.loop.change_version(version, keep_kv)
        self._no_weights = self._writer = None

    def cancel_writing(self) -> None:
        """Undoes `start_writing`, for a writer that has written nothing."""
        self._no_weights, self._writer = self._no_weights_before_writer, None

    def abandon_writing(self, writer: object) -> None:
        if self.writer is writer:
            self._writer = None

    def sleep(self, level: int) -> None:
        holder = self.holder
        with phase("sleep"):
            self._settle()
            self.loop.restart()
            self.asleep = True
            holder.release("cache")
            if level == 2:
                self._no_weights, self._writer = _DROPPED, None
                holder.release("weights")
        logger.info("asleep at level %d", level)

    def wake(self) -> None:
        holder = self.holder
        if not self.asleep:
            return
        if self._no_weights and not self.writer:
            raise EngineStateError(
                f"the engine has no weights to wake with: {self._no_weights}. "
                "Call update_weights first, which works while it sleeps"
            )
        with phase("wake"):
            holder.reserve("cache")
        self.asleep = False
        logger.info("awake")

    def expect_close(self) -> None:
        """Needs no turn. A call that holds it, and waits for a stuck rank, fails in seconds."""
        if holder := self._holder:
            holder.expect_close()

    def close(self) -> None:
        self.loop.close(EngineStateError("the engine was closed"))
        self.tickets.clear()
        self.collector.pending.clear()
        if self._holder:
            self._holder.close()
        self._holder = self._writer = None

    def _settle(self) -> None:
        if not self.obstacle:
            self.loop.finish_what_cannot_wait()
