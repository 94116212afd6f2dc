"""An episode before its first token, as plain data that `storage` can hold."""

from typing import Any

from rollout_engine.errors import ArgumentError
from rollout_engine.requests.episode_call import EpisodeRequest
from rollout_engine.requests.episode_reception import EpisodeReception
from rollout_engine.requests.reception import Reception


def saved_episode(request: EpisodeRequest) -> dict[str, Any]:
    workers, options = request.workers, request.options
    own = {"n": 1, "seed": workers.seed, "first_index": workers.indices.start // options.workers}
    return {
        "prompt": workers.prompt,
        "params": vars(workers.params) | own | {"prefix": None},
        "options": vars(options) | {"preamble": ""},  # the prompt's ids hold it already
        "sizes": _sizes(request),
    }


def loaded_episode(saved: dict[str, Any], reception: Reception) -> EpisodeRequest:
    """Its writers have no tokens yet."""
    keywords = saved["params"] | saved["options"]
    [request] = EpisodeReception(reception, keywords).receive([saved["prompt"]])
    if _sizes(request) != list(saved["sizes"]):
        raise ArgumentError("an episode was sized for another max_model_len")
    return request


def _sizes(request: EpisodeRequest) -> list[int]:
    return [request.workers.budget, request.team.spare_tokens]
