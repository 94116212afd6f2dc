"""Partial rollouts (APRIL): groups that are carried from one `collect` to the next."""

from collections.abc import Callable

from rollout_engine.config import CollectOptions
from rollout_engine.core.collection import Collection, GroupFilter, start_over
from rollout_engine.core.loop import Loop
from rollout_engine.core.pending import Entry, PendingGroups
from rollout_engine.outputs import Collected, Group


class Collector:
    def __init__(self, loop: Loop, max_running: int) -> None:
        self._loop, self._max_running = loop, max_running
        self.pending = PendingGroups()
        self.last_version: int | None = None  # of the weights at the last call
        self.versions_per_call = 1

    def prepare_lanes(self, lenient: bool) -> None:
        """Pending groups are outside the loop, but lenience must not give their lanes away."""
        history = self._loop.history
        if self._loop.idle:
            history.free_lanes()
        history.held_lanes = self.pending.lanes if lenient else None

    def collect(
        self,
        new: list[Entry],
        options: CollectOptions,
        taken: list[Entry],
        accepts: GroupFilter | None = None,
        cut_short: Callable[[], object] = lambda: False,
    ) -> Collected:
        """Adds the entries that leave to `taken`. After any exception, all are still pending."""
        loop, pending = self._loop, self.pending
        pending.add(new)
        if options.max_staleness is not None:
            pending.bound_staleness(options.max_staleness)
        if self.last_version is not None and loop.version > self.last_version:
            self.versions_per_call = loop.version - self.last_version
        self.last_version = loop.version
        if loop.scheduler.drafter:
            loop.scheduler.drafter.begin_collection()
        collection = Collection(loop, pending, options, self.versions_per_call, self._max_running)
        returned, set_aside = collection.run(new, accepts, cut_short)
        collected = Collected(map(_group_of, returned))
        collected.set_aside = list(map(_group_of, set_aside))
        pending.remove(returned + set_aside)
        taken += returned + set_aside
        return collected

    def abort_all(self) -> None:
        for entry in self.pending:
            entry.request.abort()

    def prepare_for(self, version: int) -> None:
        """To be called before the loop's version changes to this one."""
        for entry in self.pending.started:
            for sequence in entry.request.sequences:
                sequence.stamp_versions(self._loop.version)
            if version in entry.versions():  # one version would stand for two policies
                start_over(entry, self._loop)


def _group_of(entry: Entry) -> Group:
    assert entry.group is not None
    return entry.group
