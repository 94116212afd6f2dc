"""Unfinished groups and episodes as trees of plain values and arrays, and back."""

from collections.abc import Iterable, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError
from rollout_engine.pruning.judge import Judge
from rollout_engine.requests.common import Common
from rollout_engine.requests.episode_call import EpisodeRequest
from rollout_engine.requests.episode_reception import EpisodeReception
from rollout_engine.requests.reception import Reception
from rollout_engine.requests.request import Fate, Request
from rollout_engine.scheduling.offer import Offer
from rollout_engine.scheduling.sequence import UNQUEUED, Cohort, Sequence

Tree = dict[str, Any]


class RequestWriter:
    """`calls` holds what the groups of one call share, and must be saved beside them."""

    def __init__(self, version: int) -> None:
        self._version = version
        self._numbers: dict[Common, int] = {}
        self.calls: list[Tree] = []

    def group(self, request: Request) -> Tree:
        common = request.common
        if common not in self._numbers:
            self._numbers[common] = len(self.calls)
            judge = common.judge and common.judge.state()
            self.calls.append({"params": vars(request.params), "judge": judge})
        cohort = next((s.cohort for s in request.sequences if s.cohort is not UNQUEUED), None)
        return {
            "call": self._numbers[common],
            "prompt": request.prompt,
            "seed": request.seed,
            "first_index": request.indices.start,
            "budget": request.budget,
            "lane": request.lane,
            "fates": request.fates,
            "cohort": cohort and {"expected_length": cohort.expected_length},
            "rollouts": [self._rollout(s, common.route_shape) for s in request.sequences],
        }

    def episode(self, request: EpisodeRequest) -> Tree:
        workers = request.workers
        return {
            "prompt": workers.prompt,
            "params": vars(workers.params) | {"seed": workers.seed},
            "options": vars(request.options),
            "size": request.host.max_length,
            "finish_reason": request.host.finish_reason,
            "writers": [self._rollout(writer, None) for writer in request.team.writers],
        }

    def _rollout(self, sequence: Sequence, route_shape: tuple[int, int] | None) -> Tree:
        offer, top, mask = sequence.offer, sequence.top_logprobs, sequence.sampling_mask
        return {
            "tokens": np.array(sequence.completion, np.int32),
            "logprobs": sequence.logprobs(),
            "versions": np.array(sequence.versions(self._version), np.int64),
            "top_logprobs": top and _packed_top_logprobs(top),
            "sampling_mask": mask and (_lengths(mask), np.concatenate(mask)),
            "finish_reason": sequence.finish_reason,
            "offer": offer and (offer.tokens, offer.bars, offer.end),
            "hidden_state": sequence.hidden_state,
            "routes": route_shape and sequence.routed_experts(route_shape),
            "probe": sequence.probe,
        }


class RequestReader:
    """Raises an ArgumentError for what this engine cannot go on with."""

    def __init__(self, calls: list[Tree], reception: Reception, experts: int) -> None:
        self._reception, self._experts = reception, experts
        self._calls = [self._call(saved) for saved in calls]
        self._count = 0

    def group(self, saved: Tree) -> Request:
        (common, params), budget = self._calls[saved["call"]], saved["budget"]
        number, self._count = self._count, self._count + 1
        prompt, room = self._reception.check(number, saved["prompt"], budget, len(params.prefix))
        if room < budget:
            raise ArgumentError(f"prompt {number} needs a max_model_len of {len(prompt) + budget}")
        indices = range(saved["first_index"], saved["first_index"] + len(saved["rollouts"]))
        request = Request(common, params, prompt, saved["seed"], indices, budget, saved["lane"])
        request.fates = saved["fates"] and [Fate(*fate) for fate in saved["fates"]]
        cohort = Cohort(**saved["cohort"]) if saved["cohort"] else UNQUEUED
        for sequence, rollout in zip(request.sequences, saved["rollouts"], strict=True):
            _restore(sequence, rollout)
            sequence.cohort = cohort
            if common.route_shape and sequence.recorded:
                sequence.routes = self._routes(rollout["routes"], common.route_shape)
        return request

    def episode(self, saved: Tree) -> EpisodeRequest:
        # The saved prompt has its preamble already, and episodes refuse any prefix.
        keywords = saved["params"] | saved["options"] | {"preamble": "", "prefix": None}
        [request] = EpisodeReception(self._reception, keywords).receive([saved["prompt"]])
        if request.host.max_length != saved["size"]:
            raise ArgumentError("an episode needs the max_model_len with which it was submitted")
        request.host.finish_reason = saved["finish_reason"]
        for writer, rollout in zip(request.team.writers, saved["writers"], strict=True):
            _restore(writer, rollout)
        return request

    def _call(self, saved: Tree) -> tuple[Common, SamplingParams]:
        params = SamplingParams(**saved["params"] | {"max_new_tokens": None})
        judge = Judge.from_state(saved["judge"]) if saved["judge"] else None
        return self._reception.common(params, judge), params

    def _routes(self, routes: NDArray[np.int16] | None, shape: tuple[int, int]) -> list[bytes]:
        if routes is None or routes.shape[1:] != shape:
            raise ArgumentError("they lack the record that routed_experts asks for")
        if routes.max(initial=0) >= self._experts:  # version 1 does not say how many there were
            raise ArgumentError(f"they name expert {routes.max()}, and it has {self._experts}")
        return [route.tobytes() for route in routes]


def upgrade_group_of_version_1(saved: Tree) -> None:
    saved["cohort"] = None
    for rollout in saved["rollouts"]:
        top = rollout["top_logprobs"]
        rollout["top_logprobs"] = top and _packed_top_logprobs(top)
        rollout |= {"sampling_mask": None, "probe": False, "routes": rollout.get("routes")}


def _restore(sequence: Sequence, saved: Tree) -> None:
    sequence.completion = saved["tokens"].tolist()
    sequence.packed_logprobs = bytearray(saved["logprobs"].T.astype(np.float32).tobytes())
    sequence.earlier_versions = tuple(saved["versions"].tolist())
    sequence.finish_reason, sequence.probe = saved["finish_reason"], saved["probe"]
    sequence.offer = Offer(*saved["offer"]) if saved["offer"] else None
    sequence.hidden_state = saved["hidden_state"]
    if saved["top_logprobs"]:
        lengths, ids, logprobs = (array.tolist() for array in saved["top_logprobs"])
        pairs = zip(ids, logprobs, strict=True)
        sequence.top_logprobs = [dict(islice(pairs, length)) for length in lengths]
    if saved["sampling_mask"]:
        lengths, masks = saved["sampling_mask"]
        sequence.sampling_mask = np.split(masks, np.cumsum(lengths)[:-1])


def _packed_top_logprobs(top: list[dict[int, float]]) -> tuple[NDArray[Any], ...]:
    """Three arrays for all the tokens, since a JSON value for each candidate is slow."""
    ids = np.fromiter(chain.from_iterable(top), np.int32)
    logprobs = np.fromiter(chain.from_iterable(map(dict.values, top)), np.float32)
    return _lengths(top), ids, logprobs


def _lengths(rows: Iterable[Sized]) -> NDArray[np.int32]:
    return np.fromiter(map(len, rows), np.int32)
