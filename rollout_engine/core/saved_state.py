"""What `save_state` writes: the pending groups and the history."""

import hashlib
import json
from typing import Any

import numpy as np

from rollout_engine import storage
from rollout_engine.config import SamplingParams
from rollout_engine.core.collector import Entry
from rollout_engine.core.state import State
from rollout_engine.errors import ArgumentError, EngineStateError, StateFileError
from rollout_engine.pruning.judge import Judge
from rollout_engine.requests.common import Common
from rollout_engine.requests.reception import Reception
from rollout_engine.requests.request import Fate, Request
from rollout_engine.scheduling.offer import Offer
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import Trajectory

_KIND, _FORMAT_VERSION = "rollout_engine state", 1


def save_state(path: storage.FilePath, state: State, reception: Reception) -> None:
    model, version = _identity(state, reception), state.loop.version
    state.collector.pause()
    calls: dict[Common, dict[str, Any]] = {}
    groups = []
    for entry in state.collector.entries:
        common = entry.request.common
        if common not in calls:
            judge = common.judge and common.judge.state()
            calls[common] = {
                "number": len(calls),
                "params": vars(entry.request.params),
                "judge": judge,
            }
        groups.append({"call": calls[common]["number"], **_saved_group(entry, version)})
    history = {  # without `updates`: the weights may differ by the time it is loaded
        digest: {place: trajectory[:-1] for place, trajectory in known.items()}
        for digest, known in state.loop.history.items()
    }
    tree = {
        "model": model,
        "version": version,
        "seeds": reception.seeds and reception.seeds.getstate(),
        "calls": list(calls.values()),
        "groups": groups,
        "history": history,
    }
    storage.write(path, _KIND, _FORMAT_VERSION, tree)


def load_state(path: storage.FilePath, state: State, reception: Reception) -> None:
    model, loop = _identity(state, reception), state.loop
    if pending := len(state.collector.entries):
        raise EngineStateError(
            f"{pending} groups are pending and would be lost; drain() them first"
        )
    with storage.reading(path, _KIND, _FORMAT_VERSION) as tree:
        for name, theirs in tree["model"].items():
            if None not in (theirs, model[name]) and theirs != model[name]:
                raise StateFileError(
                    f"it is from another model: its {name} is {theirs}, not {model[name]}"
                )
        try:
            calls = [_loaded_call(call, reception) for call in tree["calls"]]
            entries = [
                _loaded_group(i, saved, calls[saved["call"]], reception)
                for i, saved in enumerate(tree["groups"])
            ]
        except ArgumentError as error:
            raise StateFileError(f"this engine cannot go on with its groups: {error}") from error
        history = {
            digest: {place: Trajectory._make((*row, None)) for place, row in known.items()}
            for digest, known in tree["history"].items()
        }
    if tree["version"] > loop.version:
        loop.rename_version(tree["version"])
    if reception.seeds and tree["seeds"]:
        reception.seeds.setstate(tree["seeds"])
    loop.history.clear()
    for digest, known in history.items():
        loop.history.add(digest, known)
    state.collector.replace(entries)


def _identity(state: State, reception: Reception) -> dict[str, Any]:
    """Not the weights, which training changes."""
    spec, tokenizer, tokens = state.blueprint.spec, reception.vocabulary.tokenizer, None
    if tokenizer is not None:
        vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
        tokens = hashlib.blake2b(vocabulary, digest_size=8).hexdigest()
    names = ("vocab_size", "hidden_size", "intermediate_size", "head_norm", "qkv_bias")
    sizes = {name: getattr(spec, name) for name in names}
    return {**sizes, **vars(spec.cache_shape), "tokenizer": tokens}


def _saved_group(entry: Entry, version: int) -> dict[str, Any]:
    request, route_shape = entry.request, entry.request.common.route_shape
    return {
        "prompt": request.prompt,
        "seed": request.seed,
        "first_index": request.indices.start,
        "budget": request.budget,
        "lane": request.lane,
        "fates": request.fates,
        "rollouts": [_saved_rollout(s, version, route_shape) for s in request.sequences],
        "data": entry.data,
        "max_staleness": entry.max_staleness,
        "ended": entry.end_order,
    }


def _saved_rollout(
    sequence: Sequence, version: int, route_shape: tuple[int, int] | None
) -> dict[str, Any]:
    offer = sequence.offer
    return {
        "tokens": np.array(sequence.completion, np.int32),
        "logprobs": sequence.logprobs(),
        "versions": np.array(sequence.versions(version), np.int64),
        "top_logprobs": sequence.top_logprobs,
        "finish_reason": sequence.finish_reason,
        "offer": offer and (offer.tokens, offer.bars, offer.end),
        "hidden_state": sequence.hidden_state,
        "routes": route_shape and sequence.routed_experts(route_shape),
    }


def _loaded_call(saved: dict[str, Any], reception: Reception) -> tuple[Common, SamplingParams]:
    params = SamplingParams(**saved["params"] | {"max_new_tokens": None})
    judge = Judge.from_state(saved["judge"]) if saved["judge"] else None
    return reception.common(params, judge), params


def _loaded_group(
    number: int, saved: dict[str, Any], call: tuple[Common, SamplingParams], reception: Reception
) -> Entry:
    (common, params), budget = call, saved["budget"]
    prompt, room = reception.check(number, saved["prompt"], budget, len(params.prefix))
    if room < budget:
        raise ArgumentError(f"prompt {number} needs a max_model_len of {len(prompt) + budget}")
    indices = range(saved["first_index"], saved["first_index"] + len(saved["rollouts"]))
    request = Request(common, params, prompt, saved["seed"], indices, budget, saved["lane"])
    request.fates = saved["fates"] and [Fate(*fate) for fate in saved["fates"]]
    for sequence, rollout in zip(request.sequences, saved["rollouts"], strict=True):
        sequence.completion = rollout["tokens"].tolist()
        sequence.packed_logprobs = bytearray(rollout["logprobs"].T.astype(np.float32).tobytes())
        sequence.earlier_versions = tuple(rollout["versions"].tolist())
        sequence.top_logprobs = rollout["top_logprobs"]
        sequence.finish_reason = rollout["finish_reason"]
        sequence.offer = Offer(*rollout["offer"]) if rollout["offer"] else None
        sequence.hidden_state = rollout["hidden_state"]
        if common.route_shape and sequence.recorded:
            if (routes := rollout.get("routes")) is None or routes.shape[1:] != common.route_shape:
                raise ArgumentError("they lack the record that routed_experts asks for")
            sequence.routes = [route.tobytes() for route in routes]
    return Entry(request, saved["data"], saved["max_staleness"], saved["ended"])
