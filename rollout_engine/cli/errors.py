"""The command line's own error."""

from rollout_engine.errors import RolloutEngineError


class InputError(RolloutEngineError, ValueError):
    """A prompt file, prompt or destination that cannot be used."""
