"""Checks every kernel at a model's shapes, and times the candidates of each case that they choose.

`tune` does all of it, with no cache, and returns each candidate's figures. The self-test reports
those. It knows nothing of any kernel's configuration: it sees which cases a launch asks
`Target.choose` for, and then forces each candidate in turn.
"""

import hashlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from rollout_engine.config import EngineConfig
from rollout_engine.errors import KernelError
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import Operand
from rollout_engine.models.spec import ModelSpec
from rollout_engine.worker.tuning.compilation import compile_in_parallel
from rollout_engine.worker.tuning.probe import Batch, Probe
from rollout_engine.worker.tuning.probe_target import ProbeTarget
from rollout_engine.worker.tuning.suite import Probes, Suite, probes_for
from rollout_engine.worker.tuning.timers import timer_for
from rollout_engine.worker.tuning.tolerances import checksums, rows_of, same_bits

_REFERENCE_ROWS = 64  # of a batch, evenly spaced
_LEAST_GAIN = 1.02  # a smaller one may be noise


@dataclass(frozen=True)
class Trial:
    """Of one candidate, over all the batches that asked for its case."""

    candidate: str  # its repr
    seconds: float | None  # the geometric mean. None if it was dropped, or has no rival
    bits: str  # a hash of its results
    kept: bool
    dropped: str | None  # the reason


@dataclass(frozen=True)
class Tuning:
    errors: dict[str, float]  # each probe's largest, as a share of its tolerance
    cases: dict[str, list[Trial]]  # the canonical candidate comes first

    @property
    def choices(self) -> dict[str, str]:
        """For `Target.choices`: the cases in which the canonical candidate was beaten."""
        cases = self.cases.items()
        return {case: t.candidate for case, trials in cases for t in trials[1:] if t.kept}


def tune(
    target: Target,
    config: EngineConfig,
    spec: ModelSpec,
    dtype: torch.dtype,
    suite: Suite = Suite.ENGINE,
) -> Tuning:
    """For weights of `dtype`. It leaves `target` as it is, and raises `KernelError` on a fault.

    Of `config`, it reads `kv_dtype` and `batch_invariant`. In the interpreter its batches are tiny.
    """
    try:
        with _plain_torch(target.device):
            return Tuner(target, config.batch_invariant).run(
                lambda watched: probes_for(watched, config, spec, dtype, suite)
            )
    finally:
        with suppress(RuntimeError):  # after a fault on the GPU, it would hide the kernel's name
            target.submit(torch.cuda.empty_cache)


@contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Whatever modes the trainer's thread is in."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        torch.device("cpu"),
    ):
        yield


@dataclass
class _Record:
    """What is known of a candidate so far."""

    seconds: list[float] = field(default_factory=list)  # for each batch
    bits: str = ""
    dropped: str | None = None

    def add_bits(self, results: Sequence[Operand]) -> None:
        self.bits = hashlib.sha256(self.bits.encode() + checksums(results)).hexdigest()[:16]


class _FaultError(Exception):
    """Its text says what a kernel did wrong."""


class Tuner:
    def __init__(self, target: Target, batch_invariant: bool) -> None:
        self._timer = timer_for(target.device)
        self._target = ProbeTarget(target, self._timer)
        self._batch_invariant = batch_invariant
        self._records: dict[str, dict[str, _Record]] = {}  # by case, then by candidate

    def run(self, probes_on: Callable[[Target], Probes]) -> Tuning:
        """Probes are made when they are needed, so that only one is in memory at a time."""
        probes, device, errors = probes_on(self._target), self._target.device, {}
        with tqdm(desc=f"Compiling kernels for {device}", total=0, unit="kernel") as bar:
            compile_in_parallel(lambda: self._ask_for_kernels(probes), bar)
        with tqdm(probes.items(), f"Checking and tuning them on {device}", unit="probe") as bar:
            for name, make in bar:
                with self._blaming(name):
                    errors[name] = self._examine(make())
        return Tuning(errors, {case: _trials(records) for case, records in self._records.items()})

    def _ask_for_kernels(self, probes: Probes) -> None:
        """Goes through every launch of every candidate, and runs none. Errors will come again."""
        target = self._target
        target.only_compiles = True
        for make in probes.values():
            with suppress(Exception):
                for batch in make().batches():
                    target.start()
                    batch.run()
                    for case, candidates in target.cases.items():
                        for candidate in candidates[1:]:
                            with suppress(Exception):
                                target.start(case, candidate)
                                batch.run()
                    target.start()
        target.only_compiles = False

    @contextmanager
    def _blaming(self, probe: str) -> Iterator[None]:
        self._target.start()
        try:
            yield
        except (torch.cuda.OutOfMemoryError, MemoryError):
            raise  # which is no fault of a kernel's
        except Exception as error:
            own = isinstance(error, _FaultError)
            fault = str(error) if own else f"it raised {type(error).__name__}: {error}"
            kernels = tuple(dict.fromkeys(self._target.kernels))
            cause = error.__cause__ if own else error
            raise KernelError(probe, kernels, str(self._target.device), fault) from cause

    def _examine(self, probe: Probe) -> float:
        """Returns the largest error."""
        first: Sequence[Operand] = ()
        worst = 0.0
        for batch in probe.batches():
            results = self._run(batch)
            if not (first and batch.invariant and self._batch_invariant):
                worst = max(worst, _compare_with_reference(probe, batch, results))
                first = first or results
            elif not same_bits(results, rows_of(first, batch.rows)):
                raise _FaultError(
                    f"it is not batch-invariant, since rows get other bits in {batch.description}"
                )
            for case, candidates in self._target.cases.items():
                self._try_candidates(batch, results, case, candidates)
            self._target.start()
        return worst

    def _run(self, batch: Batch, case: str | None = None, candidate: str = "") -> Sequence[Operand]:
        self._target.start(case, candidate)
        results = batch.run()
        self._target.wait()
        return results

    def _try_candidates(
        self, batch: Batch, canonical: Sequence[Operand], case: str, candidates: list[str]
    ) -> None:
        records = self._records.setdefault(case, {name: _Record() for name in candidates})
        (first, its_record), *rivals = records.items()
        its_record.add_bits(canonical)
        rivals = [(name, record) for name, record in rivals if not record.dropped]
        for name, record in rivals:
            try:
                self._try_rival(batch, canonical, case, name, record)
            except Exception as error:  # it does not compile, or does not fit
                record.dropped = f"{type(error).__name__}: {error}"
                self._require_a_working_device(case, name)
        # The canonical one runs last, and so repairs whatever a wrong one left in the KV cache.
        for _ in range(self._timer.repeats if rivals else 0):
            self._run(batch, case, first)
            its_record.seconds.append(self._timer.take_seconds())
        if rivals:
            _keep_least(its_record.seconds, self._timer.repeats)

    def _try_rival(
        self, batch: Batch, canonical: Sequence[Operand], case: str, name: str, record: _Record
    ) -> None:
        """Every timed run is compared, which gives a race more chances to show."""
        for _ in range(self._timer.repeats):
            results = self._run(batch, case, name)
            record.seconds.append(self._timer.take_seconds())
            if not same_bits(results, canonical):
                record.dropped = f"its bits differ in {batch.description}"
                break
        else:
            _keep_least(record.seconds, self._timer.repeats)
        record.add_bits(results)

    def _require_a_working_device(self, case: str, candidate: str) -> None:
        """After an illegal access, every call on the GPU fails until the process ends."""
        try:
            self._target.wait()
            self._timer.take_seconds()
        except Exception as error:
            raise _FaultError(f"{candidate} for {case} left the GPU unusable: {error}") from error


def _keep_least(seconds: list[float], repeats: int) -> None:
    seconds[-repeats:] = [min(seconds[-repeats:])]


def _compare_with_reference(probe: Probe, batch: Batch, results: Sequence[Operand]) -> float:
    count = len(batch.rows)
    some = torch.linspace(0, count - 1, min(count, _REFERENCE_ROWS), dtype=torch.float64)
    some = some.round().long().to(probe.device)
    pairs = zip(probe.expected(batch.rows[some]), rows_of(results, some), strict=True)
    share = max(expected.share_of_tolerance(result) for expected, result in pairs)
    if share > 1:
        size = f"{share:.3g} times the tolerance" if math.isfinite(share) else "any tolerance"
        raise _FaultError(f"it differs from the reference by over {size} in {batch.description}")
    return share


def _trials(records: dict[str, _Record]) -> list[Trial]:
    seconds = {
        name: statistics.geometric_mean(max(s, 1e-9) for s in record.seconds)
        for name, record in records.items()
        if record.seconds and not record.dropped
    }
    best = canonical = next(iter(records))
    if seconds and min(seconds.values()) * _LEAST_GAIN < seconds[canonical]:
        best = min(seconds, key=seconds.__getitem__)
    return [
        Trial(name, seconds.get(name), record.bits, name == best, record.dropped)
        for name, record in records.items()
    ]
