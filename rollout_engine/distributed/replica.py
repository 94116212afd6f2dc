"""One copy of a pool's model, with a scheduler of its own."""

import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_engine.config import EngineConfig
from rollout_engine.core.stepping import new_scheduler, take_step
from rollout_engine.distributed.leases import Gain, Mark, Orders, Report, parts, unpack_chunk
from rollout_engine.distributed.tensor_parallel import open_worker
from rollout_engine.distributed.weight_transfer import BucketReceiver, TensorMeta
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.runner.protocol import Site
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.sequence import UNQUEUED, Sequence
from rollout_engine.speculation.history import History, digest_of


class Replica:
    def open(self, config: EngineConfig, blueprint: Blueprint) -> Site:
        self._config = config
        self._worker = open_worker(config, blueprint)
        self._receiver = BucketReceiver()
        return self._worker.site

    def receive_bucket(self, metas: list[TensorMeta], bucket: NDArray[np.uint8]) -> None:
        self._receiver.unpack(metas, torch.tensor(bucket, device="cpu"), self._worker.write)
        self._worker.flush()

    def start(self, limits: Limits, context: int, banned: list[int]) -> None:
        self._worker.start(limits, context, np.array(banned, np.int32))

    def tell_worker(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)

    def begin(self, limits: Limits, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._history = History(self._config.history_tokens)
        self._scheduler = new_scheduler(self._config, self._worker.site, limits, self._history)
        self._leases: dict[int, Sequence] = {}
        self._numbers: dict[Sequence, int] = {}
        self._marks: dict[Sequence, list[Mark]] = {}

    def turn(self, orders: Orders, seconds: float) -> Report:
        """Steps for about so long."""
        deadline, scheduler = time.perf_counter() + seconds, self._scheduler
        self._obey(orders)
        touched: set[Sequence] = set()
        failed: set[Sequence] = set()
        while scheduler.busy:
            outcome = take_step(scheduler, self._worker)
            touched.update(outcome.drawers, outcome.finished)
            if halted := [s for s in outcome.drawers if s.halted]:
                scheduler.withdraw(halted)
            if outcome.failed is not None:
                failed |= outcome.failed
                self._requeue_all_but(failed)
            if failed or time.perf_counter() > deadline:
                break
        return self._report(touched | failed | {s for s in self._marks if s.script}, failed)

    def _obey(self, orders: Orders) -> None:
        scheduler = self._scheduler
        self._history.updates = orders.updates
        if orders.reset:
            scheduler.reset()
            self._end_leases(list(self._marks))
        if orders.forget_prefixes:
            scheduler.forget_prefixes()
        if revoked := [self._leases[n] for n in orders.revoked if n in self._leases]:
            self._take_out(revoked)
        for packed in orders.chunks:
            leases, earlier = unpack_chunk(packed, self._vocabulary)
            # They may have been revoked before these orders were sent.
            leases = {n: s for n, s in leases.items() if n not in orders.revoked}
            if siblings := list(leases.values()):
                self._history.clear()
                self._history.add(digest_of(siblings[0].prompt), earlier)
                self._admit(siblings)
            for number, sequence in leases.items():
                self._leases[number], self._numbers[sequence] = sequence, number
                self._marks[sequence] = list(map(Mark.of, parts(sequence)))

    def _admit(self, siblings: list[Sequence]) -> None:
        for sequence in siblings:
            sequence.cohort = UNQUEUED  # it was a copy of that
        first, drafter = siblings[0], self._scheduler.drafter
        if drafter and not (first.script or first.unscored):
            drafter.admit(siblings)
        self._scheduler.add(siblings)

    def _take_out(self, revoked: list[Sequence]) -> None:
        """Followers wait for their leader's prefill, so those that stay need another leader."""
        leaving = set(revoked)
        teams = [[s, *s.followers] for s in self._marks if s.followers]
        broken = [team for team in teams if not leaving.isdisjoint(team)]
        self._scheduler.withdraw(leaving.union(*broken))
        self._end_leases(revoked)
        for team in broken:
            if staying := [s for s in team if s not in leaving]:
                self._admit(staying)

    def _requeue_all_but(self, failed: set[Sequence]) -> None:
        self._scheduler.reset()
        for sequence in self._marks:
            if not (sequence in failed or sequence.finish_reason or sequence.halted):
                self._scheduler.add([sequence])

    def _report(self, touched: set[Sequence], failed: set[Sequence]) -> Report:
        report = Report({}, [self._numbers[s] for s in failed], self._scheduler.stats())
        for sequence in touched:
            own = parts(sequence)
            report.gains[self._numbers[sequence]] = list(
                map(Gain.since, self._marks[sequence], own)
            )
            self._marks[sequence] = list(map(Mark.of, own))
        self._end_leases([s for s in touched if s.finish_reason or s.halted or s in failed])
        return report

    def _end_leases(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            del self._leases[self._numbers.pop(sequence)], self._marks[sequence]
