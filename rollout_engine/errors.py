"""Our errors. Each also derives from the built-in that a caller would expect."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

CHECK_VARIABLE = "ROLLOUT_ENGINE_CHECK_KERNELS"


class RolloutEngineError(Exception):
    """The base of every error that this package raises on purpose."""


class ArgumentError(RolloutEngineError, ValueError):
    """An argument is outside its limits. No work has started."""


class ArgumentTypeError(RolloutEngineError, TypeError):
    """An argument has the wrong type. No work has started."""


class PromptError(ArgumentError):
    """The prompt at `index` in the call cannot be served, for `reason`."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.reason}"


class CheckpointError(RolloutEngineError, ValueError):
    """A model is missing or damaged, or uses something that the engine lacks."""


class WeightError(CheckpointError):
    """The tensors of a checkpoint or an update are not the model's, or the update is over."""


class StateFileError(RolloutEngineError, ValueError):
    """A saved state, pruner or allocator is damaged, too new, or from another model."""


class GroupError(RolloutEngineError, RuntimeError):
    """A group cannot go on. Its call fails, and no other."""

    ticket: int | None = None
    """From `step`: the group that failed, and is dropped."""
    data: object = None
    """From `step` or `collect`: the `data` of the group that failed."""


class TowerError(GroupError):
    """The picture or clip with this `digest` could not be encoded."""

    def __init__(self, digest: bytes, reason: str) -> None:
        super().__init__(digest, reason)
        self.digest = digest
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class NumericalError(GroupError):
    """The model produced logits that define no distribution."""


class ConstraintError(NumericalError):
    """A rollout came to a point at which its constraint lets no token follow."""


class KernelError(RolloutEngineError, RuntimeError):
    """A kernel failed its check on this GPU. `probe` says what it computed, and `fault` how."""

    def __init__(self, probe: str, kernels: tuple[str, ...], device: str, fault: str) -> None:
        super().__init__(probe, kernels, device, fault)
        self.probe = probe
        self.kernels = kernels
        self.device = device
        self.fault = fault

    def __str__(self) -> str:
        kernels = f" (kernels: {', '.join(self.kernels)})" if self.kernels else ""
        return (
            f"{self.probe}{kernels} failed its check on {self.device}: {self.fault}\n"
            "Please report this to the maintainers of rollout-engine, with this message, the file "
            "from `rollout-engine selftest --out report.json`, and the output of "
            "`rollout-engine info`.\n"
            "Meanwhile, use device='cpu', or try another dtype or another version of Triton. "
            f"{CHECK_VARIABLE}=0 skips the check, and rollouts may then be wrong."
        )


class NarrowingWarning(UserWarning):
    """On a GPU, an update's weights lose precision in the type that `dtype="auto"` chose."""


class PromptWarning(UserWarning):
    """A chat can be read in two ways, and the engine has taken one of them."""


class SeedReuseWarning(UserWarning):
    """A prompt is sampled with noise that it had before an update, or has in another call."""


class EngineStateError(RolloutEngineError, RuntimeError):
    """The engine cannot take this call now."""


@contextmanager
def about_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise PromptError(index, str(error)) from error.__cause__


@contextmanager
def failing_as(error_type: type[RolloutEngineError], problem: str) -> Iterator[None]:
    """Around a library that raises many types of error, some without saying what it was doing."""
    try:
        yield
    except RolloutEngineError:
        raise
    except Exception as error:
        raise error_type(f"{problem}: {error}") from error


@contextmanager
def needing_extra(extra: str, what: str, otherwise: str = "") -> Iterator[None]:
    """Around the imports of an optional part."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ArgumentError(
            f"{what} needs the module {error.name}: install rollout-engine[{extra}]{otherwise}"
        ) from error


def warn(message: str, category: type[Warning]) -> None:
    """Points the warning at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("rollout_engine."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
