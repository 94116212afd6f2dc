"""Our errors. Each also derives from the built-in that a caller would expect."""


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


class NumericalError(RolloutEngineError, RuntimeError):
    """The model produced logits that define no distribution."""


class EngineStateError(RolloutEngineError, RuntimeError):
    """The engine cannot take this call now."""
