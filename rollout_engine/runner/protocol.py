"""What an engine needs of a back end."""

from typing import Protocol

from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.runner.sizing import Room
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan


class Runner(Protocol):
    def run(self, plan: StepPlan) -> Samples:
        """A draw from logits with NaN or infinity gives INVALID_TOKEN."""


class Backend(Protocol):
    """Made before the weights are loaded, so that what cannot fit is refused at once."""

    name: str
    room: Room

    @property
    def kernels(self) -> Kernels: ...

    def new_runner(self, model: Decoder, limits: Limits, context: int, banned: Ints) -> Runner:
        """`banned` are the ids that are never drawn."""
