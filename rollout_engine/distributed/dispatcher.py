"""Stands where a scheduler would in a pool's loop, and leases its sequences to the replicas."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import count

from rollout_engine.core.stepping import Outcome
from rollout_engine.distributed.fleet import Fleet, Member
from rollout_engine.distributed.leases import Chunk, Orders, Report, pack_chunk, parts
from rollout_engine.interrupts import interruptible
from rollout_engine.kernels.layout import ceil_div
from rollout_engine.outputs import FinishReason, Stats
from rollout_engine.scheduling.drafts import Drafter
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import History

_TURN_SECONDS = 0.05
_TURNS_AHEAD = 2  # so that a replica never waits for the pool's answer
_LEAST_RELIEF = 0.1  # of a step's time, for which a move is worth its prefill
_GAUGES = ("kv_tokens_in_use", "running_sequences", "waiting_sequences")


@dataclass(eq=False)
class _Account:
    """Of one replica."""

    member: Member
    leases: dict[Sequence, int] = field(default_factory=dict)
    sequences: dict[int, Sequence] = field(default_factory=dict)  # the same, by number
    orders: Orders = field(default_factory=Orders)  # not yet sent
    stats: Stats = field(default_factory=Stats)


class Dispatcher:
    drafter: Drafter | None = None  # each replica has its own

    def __init__(self, fleet: Fleet, limits: Limits, history: History, weight_bytes: int) -> None:
        self.totals = Stats()
        self._fleet, self._limits, self._history = fleet, limits, history
        self._weight_bytes = weight_bytes
        self._accounts = {member: _Account(member) for member in fleet.members}
        self._numbers = count()
        self.reset()

    def reset(self) -> None:
        self._queue: deque[list[Sequence]] = deque()
        self._waiting: dict[Sequence, list[Sequence]] = {}  # each with its entry in the queue
        self._parked: set[Sequence] = set()
        for account in self._accounts.values():
            account.leases, account.sequences, account.orders = {}, {}, Orders(reset=True)

    def add(self, siblings: list[Sequence]) -> None:
        self._parked.update(s for s in siblings if s.halted)
        self._enqueue([s for s in siblings if not s.halted])

    def abort(self, sequences: Iterable[Sequence], reason: FinishReason = "aborted") -> None:
        for sequence in sequences:
            self._let_go(sequence)
            sequence.finish_reason = sequence.finish_reason or reason

    def withdraw(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._let_go(sequence)

    def apply_halts(self, sequences: Iterable[Sequence]) -> None:
        """A replica's copy would halt where it was told to before, so each is leased anew."""
        for siblings in _by_stem(s for s in dict.fromkeys(sequences) if not s.finish_reason):
            self.withdraw(siblings)
            self.add(siblings)

    def close_waves(self) -> None:
        """Its queue is in order of arrival."""

    def forget_prefixes(self) -> None:
        for account in self._accounts.values():
            account.orders.forget_prefixes = True

    def restart_prefills(self) -> None:
        """And all else: what is not yet reported came from the old weights."""
        for account in self._accounts.values():
            self._recall(account)
            account.orders = Orders(reset=True)

    def stats(self) -> Stats:
        sums = Counter(vars(self.totals))
        sums["waiting_sequences"] = len(self._waiting) + len(self._parked)
        for account in self._accounts.values():
            idle = replace(account.stats, **dict.fromkeys(_GAUGES, 0))
            sums.update(vars(account.stats if account.leases else idle))
        return Stats(**{item.name: sums[item.name] for item in fields(Stats)})

    def step(self) -> Outcome:
        """Until one replica reports."""
        living = self._living()
        self._move_stragglers(living)
        self._hand_out(living)
        for account in living:
            while account.leases and len(account.member.turns) < _TURNS_AHEAD:
                orders = replace(account.orders, updates=self._history.updates)
                self._fleet.ask_for_turn(account.member, orders, _TURN_SECONDS)
                account.orders = Orders()
        with interruptible():
            member = self._fleet.wait_for_turn()
        report = self._fleet.take_report(member)
        return self._settle(self._accounts[member], report) if report else Outcome()

    def _living(self) -> list[_Account]:
        for account in self._accounts.values():
            if not account.member.alive:
                self._recall(account)
        self._fleet.check_alive()
        return [self._accounts[member] for member in self._fleet.living]

    def _hand_out(self, living: list[_Account]) -> None:
        """To the least loaded. What no replica could start soon stays here, for the first free."""
        total = len(self._waiting) + sum(len(account.leases) for account in living)
        fair_share = ceil_div(total, len(living))
        capacity = min(fair_share, 2 * self._limits.max_running)
        while self._queue:
            account = min(living, key=lambda account: len(account.leases))
            if len(account.leases) >= capacity:
                break
            entry = self._queue.popleft()
            siblings = [s for s in entry if self._waiting.get(s) is entry]
            # Whole if it fits at all, as siblings share their prompt's pages and their drafts.
            self._lease(account, siblings[:capacity])
            self._enqueue(siblings[capacity:], first=True)

    def _move_stragglers(self, living: list[_Account]) -> None:
        """An idle replica takes half of the busiest one's sequences."""
        idle = [account for account in living if not account.leases]
        for account in idle if not self._waiting else ():
            busiest = max(living, key=lambda account: len(account.leases))
            chunk = self._limits.chunk_tokens
            far_from_done = [s for s in busiest.leases if s.max_length - s.length >= chunk]
            moving = far_from_done[::-1][: len(busiest.leases) // 2]
            if sum(map(self._burden, moving)) >= _LEAST_RELIEF:
                for siblings in _by_stem(moving):
                    self.withdraw(siblings)
                    self._lease(account, siblings)
                self.totals.moved_rollouts += len(moving)

    def _burden(self, sequence: Sequence) -> float:
        """What it adds to a step, as a share of the time that reading the weights takes."""
        room = self._fleet.site.room
        return 1 / room.fixed_rows + sequence.length * room.token_bytes / self._weight_bytes

    def _settle(self, account: _Account, report: Report) -> Outcome:
        account.stats = report.stats
        drawers, finished, drawn = [], [], Counter[int]()
        failed = {account.sequences[n] for n in report.failed if n in account.sequences}
        for number, gains in report.gains.items():
            if sequence := account.sequences.get(number):
                for part, gain in zip(parts(sequence), gains, strict=True):
                    gain.add_to(part)
                    drawn[sequence.job] += len(gain.tokens)
                if gains[0].tokens:
                    drawers.append(sequence)
                if sequence.finish_reason:
                    finished.append(sequence)
                    self._let_go(sequence)
        return Outcome(drawers, finished, lambda: drawn, failed or None)

    def _lease(self, account: _Account, siblings: list[Sequence]) -> None:
        if not siblings:
            return
        numbered = {next(self._numbers): sequence for sequence in siblings}
        chunk = Chunk(numbered, self._history.excerpt(siblings))
        account.orders.chunks.append(pack_chunk(chunk))
        for number, sequence in numbered.items():
            self._waiting.pop(sequence, None)
            account.leases[sequence], account.sequences[number] = number, sequence

    def _recall(self, account: _Account) -> None:
        sequences = list(account.leases)
        self.withdraw(sequences)
        for siblings in _by_stem(sequences):
            self._enqueue(siblings, first=True)

    def _enqueue(self, siblings: list[Sequence], first: bool = False) -> None:
        if siblings:
            (self._queue.appendleft if first else self._queue.append)(siblings)
            self._waiting.update(dict.fromkeys(siblings, siblings))

    def _let_go(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._parked.discard(sequence)
        if not self._waiting:
            self._queue.clear()  # of stale entries, which would keep their sequences alive
        for account in self._accounts.values():
            if (number := account.leases.pop(sequence, None)) is not None:
                del account.sequences[number]
                account.orders.revoked.add(number)


def _by_stem(sequences: Iterable[Sequence]) -> list[list[Sequence]]:
    """Those that may be queued together: of one prompt in one call. An episode is alone."""
    families: dict[object, list[Sequence]] = {}
    for s in sequences:
        families.setdefault(s if s.script else (s.job, id(s.prompt)), []).append(s)
    return list(families.values())
