"""Steps the jobs in flight, and ends each with exactly one result or error."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from rollout_engine.core.jobs import Job, Result
from rollout_engine.core.stepping import Outcome, Scheduling
from rollout_engine.errors import NumericalError
from rollout_engine.interrupts import interruptible
from rollout_engine.outputs import Progress
from rollout_engine.profiling import phase
from rollout_engine.requests.policy import Policy
from rollout_engine.scheduling.sequence import NEVER, Sequence
from rollout_engine.speculation.history import History

logger = logging.getLogger(__name__)


class Observer(Protocol):
    def opened(self, job: Job[Any]) -> None: ...

    def advanced(self, sequences: list[Sequence]) -> None:
        """Each has got tokens, or was aborted."""

    def updated(self, version: int) -> None: ...


class Loop:
    """A sequence's tokens are all that it needs to go on: its pages can be computed again.

    So one move, `restart`, serves new weights, sleep and recovery from an exception.
    """

    def __init__(
        self, scheduler: Scheduling, take_step: Callable[[], Outcome], history: History
    ) -> None:
        self.scheduler = scheduler
        self.history = history
        self.version = 0
        self.dtypes = ("", "", False)  # the rest of a `Policy`, which `State` fills in
        self.observers: list[Observer] = []
        self._take_step: Callable[[], Outcome] | None = take_step
        self._jobs: dict[int, Job[Any]] = {}  # in order of arrival
        self._watched: dict[int, Job[Any]] = {}  # those with a progress callback
        self._last_number = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def policy(self) -> Policy:
        return Policy(self.version, *self.dtypes)

    def open(self, job: Job[Any]) -> None:
        with self._recovering(dropping=job):
            self._open(job)

    def step(self) -> None:
        with self._recovering():
            self._step()

    def run(self, job: Job[Result]) -> Result:
        """Opens a job and steps until it ends. Any exception drops it, and no other."""
        with self._recovering(dropping=job):
            self._open(job)
            while not job.ended:
                self._step()
        return job.result()

    def abort(self, job: Job[Any], error: BaseException | None = None) -> None:
        """Ends a job with what it has, or with `error`. Harmless if it has ended."""
        with self._recovering():
            self._abort(job, error)

    def withdraw(self, job: Job[Any]) -> None:
        """Takes a job out unfinished. Its work can be opened again, in another job."""
        with self._recovering(dropping=job):
            if job.number in self._jobs:
                self.scheduler.withdraw(job.sequences())
                self._forget(job)

    def abort_all(self) -> None:
        for job in [job for job in self._jobs.values() if job.work.spans_updates]:
            self.abort(job)

    def finish_what_cannot_wait(self) -> None:
        for job in [job for job in self._jobs.values() if not job.work.spans_updates]:
            while not job.ended:
                self.step()

    def restart(self) -> None:
        """Frees every page and cached prefix, and queues the unfinished sequences again."""
        self.scheduler.reset()
        for job in list(self._jobs.values()):
            if job.ended:
                self._deliver(job)
            else:
                job.work.rewind()
                self._queue(job)

    def forget_prefixes(self) -> None:
        if self.idle:  # which also leaves the eviction policy as in a new engine
            self.restart()
        else:
            with self._recovering():
                self.scheduler.forget_prefixes()

    def clear_cache(self) -> None:
        self.forget_prefixes()
        self.history.clear()
        if self.scheduler.drafter:
            self.scheduler.drafter.forget()

    def change_version(self, version: int, keep_kv: bool) -> None:
        """To be called when the weights have changed, before the next step."""
        self.rename_version(version)
        self.scheduler.totals.weight_updates += 1
        self.history.updates += 1
        self.history.free_lanes()
        with self._recovering():
            # If these went on, one version would stand for two policies.
            outdated = [job for job in self._jobs.values() if job.has_tokens_of(version)]
            for job in outdated:
                job.work.start_over()
                self._admit_to_drafter(job)
                self.scheduler.totals.restarted_groups += len(job.work.groups)
            if keep_kv and not outdated:
                self.scheduler.restart_prefills()
                self.scheduler.forget_prefixes()
            else:
                self.restart()
        for observer in self.observers:
            observer.updated(version)

    def rename_version(self, version: int) -> None:
        """For the tokens from now on."""
        for job in self._jobs.values():
            for sequence in job.sequences():
                sequence.stamp_versions(self.version)
        self.version = version

    def close(self, error: BaseException) -> None:
        for job in list(self._jobs.values()):
            self.abort(job, error)
        self.scheduler.reset()
        self.history.clear()
        self._take_step = self.scheduler.drafter = None

    @contextmanager
    def _recovering(self, dropping: Job[Any] | None = None) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if dropping:
                self._forget(dropping)
            self.restart()
            raise

    def _open(self, job: Job[Any]) -> None:
        job.number = self._last_number = self._last_number + 1
        for sequence in job.sequences():
            sequence.job = job.number
            job.total += 1
        self._jobs[job.number] = job
        if job.progress:
            self._watched[job.number] = job
        logger.debug("call %d: queued %d sequences", job.number, job.total)
        for observer in self.observers:
            observer.opened(job)
        self._admit_to_drafter(job)
        self._queue(job)

    def _admit_to_drafter(self, job: Job[Any]) -> None:
        if drafter := self.scheduler.drafter:
            for siblings in job.rollout_groups():
                drafter.admit(siblings)

    def _queue(self, job: Job[Any]) -> None:
        job.unfinished = 0
        for siblings in job.work.unfinished_siblings():
            self.scheduler.add(siblings)
            job.unfinished += len(siblings)
        if not job.unfinished:
            self._end(job)

    def _step(self) -> None:
        assert self._take_step
        outcome = self._take_step()
        if outcome.failed is not None:
            self._fail(outcome.failed)
            return
        halted = [s for s in outcome.drawers if s.halt_at != NEVER and s.halted]
        pruned = self._review(outcome.finished, halted) if outcome.finished or halted else []
        for observer in self.observers:
            observer.advanced(outcome.drawers + pruned)
        finished = outcome.finished + pruned
        advanced = {sequence.job: self._jobs[sequence.job] for sequence in finished}
        for sequence in finished:
            advanced[sequence.job].unfinished -= 1
        if self._watched:
            self._report_progress(outcome.drawn())
        for job in advanced.values():
            if not job.unfinished and not job.ended:
                self._end(job)

    def _review(self, finished: list[Sequence], halted: list[Sequence]) -> list[Sequence]:
        """Returns those that their jobs then prune."""
        by_job = defaultdict(list)
        for sequence in finished + halted:
            by_job[sequence.job].append(sequence)
        pruned, moved = [], []
        for number, arrived in by_job.items():
            its_pruned, its_moved = self._jobs[number].work.review(arrived)
            pruned += its_pruned
            moved += its_moved
        self.scheduler.abort(pruned, "pruned")
        self.scheduler.apply_halts(halted + moved)
        self.scheduler.totals.pruned_rollouts += len(pruned)
        return pruned

    def _fail(self, failed: set[Sequence]) -> None:
        """Ends the jobs that drew from NaN. The others take the step again."""
        for number in {sequence.job for sequence in failed}:
            error = NumericalError(
                "the model's logits hold NaN or infinity, so no token can be drawn; "
                "check the weights for NaN, or for an overflow in float16"
            )
            self._end(self._jobs[number], error)
        self.restart()

    def _report_progress(self, drawn: Counter[int]) -> None:
        for job in list(self._watched.values()):
            assert job.progress
            job.generated_tokens += drawn[job.number]
            try:
                with interruptible():
                    job.progress(
                        Progress(job.total - job.unfinished, job.total, job.generated_tokens)
                    )
            except Exception as error:  # its own call's, whichever call is stepping
                self._abort(job, error)

    def _abort(self, job: Job[Any], error: BaseException | None) -> None:
        if job.number not in self._jobs:
            return
        unfinished = [sequence for sequence in job.sequences() if not sequence.finish_reason]
        self.scheduler.abort(unfinished)
        for observer in self.observers:
            observer.advanced(unfinished)
        self._end(job, error)

    def _end(self, job: Job[Any], error: BaseException | None = None) -> None:
        job.error = error
        if error is None:
            with phase("results"):
                job.value = job.work.result(self.policy)
                # Now and in order, so that it does not depend on which of them finished first.
                for siblings in job.rollout_groups():
                    self.history.record(siblings)
        job.ended = True
        logger.debug("call %d: ended with %s", job.number, repr(error) if error else "its result")
        self._deliver(job)

    def _deliver(self, job: Job[Any]) -> None:
        if job.on_end:
            job.on_end(job)
        self._forget(job)

    def _forget(self, job: Job[Any]) -> None:
        self._watched.pop(job.number, None)
        self._jobs.pop(job.number, None)
