"""Runs the tower for a step's pictures and clips, and then the model runner."""

from rollout_engine.outputs import Stats
from rollout_engine.profiling import phase
from rollout_engine.sampling.metadata import SamplingMetadata
from rollout_engine.scheduler.forward_batch import ForwardBatch
from rollout_engine.vision.tower import Tower
from rollout_engine.worker.executor import ModelRunner, PendingSamples


class TowerRunner:
    """Unlike other runners, it waits for the device in a step that encodes an item."""

    def __init__(self, tower: Tower, runner: ModelRunner) -> None:
        self._tower, self._runner = tower, runner
        self.totals = Stats()  # where it counts

    def forward(self, batch: ForwardBatch) -> None:
        if batch.media:
            with phase("tower"):
                features = self._tower.features(batch.media, self.totals)
            batch = batch._replace(media=(), features=features)
        self._runner.forward(batch)

    def sample(self, metadata: SamplingMetadata) -> PendingSamples:
        return self._runner.sample(metadata)

    def synchronize(self) -> None:
        self._runner.synchronize()
