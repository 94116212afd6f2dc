"""What lasts from one `collect` to the next, and what other calls do to it."""

from collections.abc import Callable
from typing import Any

from rollout_engine.config import CollectOptions
from rollout_engine.methods.partial.collection import Collection, Core
from rollout_engine.methods.partial.deadlines import Pace
from rollout_engine.methods.partial.pending import Entry, PendingGroups
from rollout_engine.outputs import Collected, Group
from rollout_engine.requests.events import Event, WeightsUpdated
from rollout_engine.scheduler.interface import SchedulerInterface
from rollout_engine.speculation.history import History


class Collector:
    """The caller holds the engine's lock."""

    def __init__(self, history: History, scheduler: SchedulerInterface, max_running: int) -> None:
        self._history, self._scheduler, self._max_running = history, scheduler, max_running
        self.pending = PendingGroups(history.held_lanes)
        self.pace = Pace()
        self.collection: Collection | None = None  # while a call runs
        self._event_loop: object = None  # on which the last call's filter ran

    def begin(
        self, core: Core, new: list[Entry], options: CollectOptions, filtered: bool
    ) -> Collection:
        self.pending.add(new)
        if options.max_staleness is not None:
            self.pending.bound_staleness(options.max_staleness)
        self.pace.begin_call(core.version)
        if self._scheduler.drafter:
            self._scheduler.drafter.begin_collection()
        self.collection = Collection(
            core, self.pending, options, self.pace, self._max_running, new, filtered
        )
        return self.collection

    def judge_on(self, event_loop: object) -> None:
        """Verdicts that another event loop owes may never come, so they are asked for again."""
        moved, self._event_loop = event_loop is not self._event_loop, event_loop
        for entry in self.pending.started:
            verdict = entry.verdict
            if verdict and (verdict.cancelled() or (moved and not verdict.done())):
                entry.verdict = None

    def end(self, version: int) -> None:
        """Pending groups leave the engine with each call, so they cost other calls nothing."""
        collection, self.collection = self.collection, None
        if collection:
            self.pace.end_call(version)
            collection.close()

    def hand_out(self, collection: Collection, taken: list[Entry]) -> Collected:
        """Adds the entries that leave to `taken`."""
        returned, set_aside = collection.outcome()
        collected = Collected(map(_group_of, returned))
        collected.set_aside = list(map(_group_of, set_aside))
        self.pending.remove(returned + set_aside)
        taken += returned + set_aside
        return collected

    def abort(self, where: Callable[[Any], object]) -> int:
        """Ends the unfinished groups whose `data` matches, with what they have."""
        entries = [entry for entry in self.pending if _is_unfinished(entry) and where(entry.data)]
        self._withdraw(entries)
        for entry in entries:
            entry.state.abort()
        return len(entries)

    def abort_all(self) -> None:
        self.abort(lambda _: True)
        if self.collection:
            self.collection.stopped = True

    def cancel(self, where: Callable[[Any], object]) -> int:
        entries = [entry for entry in self.pending if where(entry.data)]
        self._withdraw(entries)
        self.pending.remove(entries)
        return len(entries)

    def on_event(self, event: Event) -> None:
        if not isinstance(event, WeightsUpdated):
            return
        for entry in self.pending.started:
            for sequence in entry.state.sequences:
                sequence.stamp_versions(event.previous_version)
            if event.version in entry.versions():  # one version would stand for two policies
                self._withdraw([entry])
                entry.start_over(self._history, self._scheduler.totals)
        if self.collection:
            self.collection.needs_plan = True

    def _withdraw(self, entries: list[Entry]) -> None:
        if self.collection and entries:
            self.collection.withdraw(entries)


def _is_unfinished(entry: Entry) -> bool:
    return not all(sequence.finish_reason for sequence in entry.state.sequences)


def _group_of(entry: Entry) -> Group:
    assert entry.group is not None
    return entry.group
