"""The scheduler of a pool's engine core. It leases the sequences to the replicas."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import count

from rollout_engine.arrays import ceil_div
from rollout_engine.cache.limits import Limits
from rollout_engine.distributed.leases import Chunk, Orders, Report, pack_chunk
from rollout_engine.distributed.ray_executor import RayExecutor, ReplicaHandle
from rollout_engine.interrupts import interruptible
from rollout_engine.outputs import FinishReason, Stats
from rollout_engine.scheduler.drafts import Drafter
from rollout_engine.scheduler.output import StepOutput
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.speculation.history import History

_TURN_SECONDS = 0.05
_TURNS_AHEAD = 2  # so that a replica never waits for the pool's answer
_LEAST_RELIEF = 0.1  # of a step's time, for which a move is worth its prefill
_GAUGES = ("kv_tokens_in_use", "running_sequences", "waiting_sequences")


@dataclass(eq=False)
class _ReplicaLoad:
    """Of one replica."""

    replica: ReplicaHandle
    leases: dict[Sequence, int] = field(default_factory=dict)
    sequences: dict[int, Sequence] = field(default_factory=dict)  # the same, by number
    orders: Orders = field(default_factory=Orders)  # not yet sent
    stats: Stats = field(default_factory=Stats)


class Dispatcher:
    drafter: Drafter | None = None  # each replica has its own

    def __init__(
        self, executor: RayExecutor, limits: Limits, history: History, weight_bytes: int
    ) -> None:
        self.totals = Stats()
        self._executor, self._limits, self._history = executor, limits, history
        self._weight_bytes = weight_bytes
        self._loads = {replica: _ReplicaLoad(replica) for replica in executor.replicas}
        self._numbers = count()
        self.reset()

    def reset(self) -> None:
        # The second is for background sequences.
        self._queues: tuple[deque[list[Sequence]], ...] = deque(), deque()
        self._waiting: dict[Sequence, list[Sequence]] = {}  # each with its entry in the queue
        self._parked: set[Sequence] = set()
        self._holders: dict[int, _ReplicaLoad] = {}  # of the pages of each conversation's last turn
        for load in self._loads.values():
            load.leases, load.sequences, load.orders = {}, {}, Orders(reset=True)

    def add(self, siblings: list[Sequence]) -> None:
        holder = self._holders.pop(siblings[0].conversation, None) if siblings else None
        if holder and holder.replica.alive:
            self._lease(holder, siblings)
            return
        self._parked.update(s for s in siblings if s.halted)
        self._enqueue([s for s in siblings if not s.halted])

    def abort(self, sequences: Iterable[Sequence], reason: FinishReason = "aborted") -> None:
        for sequence in sequences:
            self._remove(sequence)
            sequence.finish_reason = sequence.finish_reason or reason

    def withdraw(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._remove(sequence)

    def apply_halts(self, sequences: Iterable[Sequence]) -> None:
        """A replica's copy would halt where it was told to before, so each is leased anew."""
        for siblings in _as_siblings(s for s in dict.fromkeys(sequences) if not s.finish_reason):
            self.withdraw(siblings)
            self.add(siblings)

    def release_held(self, conversation: int) -> None:
        if holder := self._holders.pop(conversation, None):
            holder.orders.released.add(conversation)

    def close_waves(self) -> None:
        """Its queue is in order of arrival."""

    def forget_prefixes(self) -> None:
        for load in self._loads.values():
            load.orders.forget_prefixes = True

    def restart_prefills(self) -> None:
        """And all else: what is not yet reported came from the old weights."""
        for load in self._loads.values():
            self._recall(load)
            load.orders = Orders(reset=True)

    def stats(self) -> Stats:
        sums = Counter(vars(self.totals))
        sums["waiting_sequences"] = len(self._waiting) + len(self._parked)
        for load in self._loads.values():
            idle = replace(load.stats, **dict.fromkeys(_GAUGES, 0))
            sums.update(vars(load.stats if load.leases else idle))
        return Stats(**{item.name: sums[item.name] for item in fields(Stats)})

    def drain(self) -> None:
        """Each replica drains its own step before its weights or its cache change."""

    def step(self) -> StepOutput:
        """Until one replica reports."""
        living = self._living()
        self._move_stragglers(living)
        self._hand_out(living)
        for load in living:
            while load.leases and len(load.replica.turns) < _TURNS_AHEAD:
                orders = replace(load.orders, updates=self._history.updates)
                self._executor.ask_for_turn(load.replica, orders, _TURN_SECONDS)
                load.orders = Orders()
        with interruptible():
            replica = self._executor.wait_for_turn()
        report = self._executor.take_report(replica)
        return (
            self._apply_report(self._loads[replica], report) if report else StepOutput([], [], [])
        )

    def _living(self) -> list[_ReplicaLoad]:
        for load in self._loads.values():
            if not load.replica.alive:
                self._recall(load)
        self._executor.check_alive()
        return [self._loads[replica] for replica in self._executor.living]

    def _hand_out(self, living: list[_ReplicaLoad]) -> None:
        """To the least loaded. What no replica could start soon stays here, for the first free."""
        total = len(self._waiting) + sum(len(load.leases) for load in living)
        fair_share = ceil_div(total, len(living))
        capacity = min(fair_share, 2 * self._limits.max_running)
        for background, queue in enumerate(self._queues):
            if not queue:
                continue
            # Background leases hold no other sequence back: a replica preempts them.
            held = {load: sum(s.background <= background for s in load.leases) for load in living}
            while queue and held[load := min(held, key=held.__getitem__)] < capacity:
                entry = queue.popleft()
                siblings = [s for s in entry if self._waiting.get(s) is entry]
                # Whole if it fits at all, as siblings share their prompt's pages and their drafts.
                self._lease(load, siblings[:capacity])
                self._enqueue(siblings[capacity:], first=True)
                held[load] += len(siblings[:capacity])

    def _move_stragglers(self, living: list[_ReplicaLoad]) -> None:
        """An idle replica takes half of the busiest one's sequences."""
        idle = [load for load in living if not load.leases]
        for load in idle if not self._waiting else ():
            busiest = max(living, key=lambda load: len(load.leases))
            chunk = self._limits.chunk_tokens
            # A conversation stays: a replica whose own are with their tools only looks idle.
            movable = (s for s in busiest.leases if not s.conversation)
            far_from_done = [s for s in movable if s.max_length - s.length >= chunk]
            moving = far_from_done[::-1][: len(busiest.leases) // 2]
            if sum(map(self._step_share, moving)) >= _LEAST_RELIEF:
                for siblings in _as_siblings(moving):
                    self.withdraw(siblings)
                    self._lease(load, siblings)
                self.totals.moved_rollouts += len(moving)

    def _step_share(self, sequence: Sequence) -> float:
        """What it adds to a step, as a share of the time that reading the weights takes."""
        memory = self._executor.device_info.memory
        return 1 / memory.fixed_rows + sequence.length * memory.token_bytes / self._weight_bytes

    def _apply_report(self, load: _ReplicaLoad, report: Report) -> StepOutput:
        load.stats = report.stats
        failed = {load.sequences[n] for n in report.failed if n in load.sequences}
        output = StepOutput([], [], [], failed or None)
        for number, deltas in report.deltas.items():
            if sequence := load.sequences.get(number):
                for each, delta in zip(sequence.with_writers, deltas, strict=True):
                    delta.apply_to(each)
                if any(delta.tokens for delta in deltas):
                    output.advanced.append(sequence)
                if sequence.halted:
                    output.halted.append(sequence)
                if sequence.finish_reason:
                    output.finished.append(sequence)
                    self._remove(sequence)
                    if sequence.conversation:
                        self._holders[sequence.conversation] = load
        return output

    def _lease(self, load: _ReplicaLoad, siblings: list[Sequence]) -> None:
        if not siblings:
            return
        numbered = {next(self._numbers): sequence for sequence in siblings}
        chunk = Chunk(numbered, self._history.excerpt(siblings))
        load.orders.chunks.append(pack_chunk(chunk))
        for number, sequence in numbered.items():
            self._waiting.pop(sequence, None)
            load.leases[sequence], load.sequences[number] = number, sequence

    def _recall(self, load: _ReplicaLoad) -> None:
        sequences = list(load.leases)
        self.withdraw(sequences)
        for siblings in _as_siblings(sequences):
            self._enqueue(siblings, first=True)

    def _enqueue(self, siblings: list[Sequence], first: bool = False) -> None:
        if siblings:
            queue = self._queues[siblings[0].background]
            (queue.appendleft if first else queue.append)(siblings)
            self._waiting.update(dict.fromkeys(siblings, siblings))

    def _remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._parked.discard(sequence)
        if not self._waiting:
            for queue in self._queues:
                queue.clear()  # of stale entries, which would keep their sequences alive
        for load in self._loads.values():
            if (number := load.leases.pop(sequence, None)) is not None:
                del load.sequences[number]
                load.orders.revoked.add(number)
                if sequence.conversation and not sequence.finish_reason:
                    # Its copy may have ended meanwhile, or not have started.
                    load.orders.released.add(sequence.conversation)


def _as_siblings(sequences: Iterable[Sequence]) -> list[list[Sequence]]:
    """Those that may be queued together: of one prompt in one call. An episode is alone."""
    families: dict[object, list[Sequence]] = {}
    for s in sequences:
        families.setdefault(s if s.script else (s.request_id, id(s.prompt)), []).append(s)
    return list(families.values())
