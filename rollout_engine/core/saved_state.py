"""What `save_state` writes: the pending groups, the submitted groups and the history."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from rollout_engine import storage
from rollout_engine.core.jobs import Work
from rollout_engine.core.model_identity import check_same_model, model_identity
from rollout_engine.core.pending import Entry
from rollout_engine.core.saved_requests import (
    RequestReader,
    RequestWriter,
    Tree,
    upgrade_group_of_version_1,
)
from rollout_engine.core.state import State
from rollout_engine.core.tickets import GroupJob
from rollout_engine.errors import ArgumentError, EngineStateError, StateFileError
from rollout_engine.outputs import Group
from rollout_engine.requests.call import Call
from rollout_engine.requests.episode_call import EpisodeCall
from rollout_engine.requests.reception import Reception
from rollout_engine.speculation.history import Trajectory

_KIND, _FORMAT_VERSION = "rollout_engine state", 2


def save_state(path: storage.FilePath, state: State, reception: Reception) -> None:
    state.check_open()
    loop, collector, writer = state.loop, state.collector, RequestWriter(state.loop.version)
    groups = [
        writer.group(entry.request)
        | {
            "data": entry.data,
            "max_staleness": collector.pending.max_staleness(entry),
            "wave": entry.wave,
            "ended": entry.end_order,
        }
        for entry in collector.pending
    ]
    submitted = [_saved_ticket(ticket, job, writer) for ticket, job in state.tickets.items()]
    history = {  # without `updates`: the weights may differ by the time it is loaded
        digest: {place: trajectory[:-1] for place, trajectory in known.items()}
        for digest, known in loop.history.items()
    }
    tree = {
        "model": model_identity(state.blueprint.spec, reception.vocabulary.tokenizer),
        "version": loop.version,
        "seeds": reception.seeds and reception.seeds.getstate(),
        "calls": writer.calls,
        "groups": groups,
        "pace": (collector.last_version, collector.versions_per_call),
        "submitted": submitted,
        "last_ticket": state.tickets.last,
        "history": history,
    }
    storage.write(path, _KIND, _FORMAT_VERSION, tree)
    # The cache decides which groups finish first, and the engine that loads the file has none.
    if submitted:
        loop.restart()
    else:
        loop.forget_prefixes()


def load_state(path: storage.FilePath, state: State, reception: Reception) -> None:
    state.check_open()
    loop, spec = state.loop, state.blueprint.spec
    if pending := len(state.collector.pending):
        raise EngineStateError(
            f"{pending} groups are pending and would be lost; drain() them first"
        )
    with storage.reading(path, _KIND, _FORMAT_VERSION, {1: _upgrade_version_1}) as tree:
        check_same_model(tree["model"], model_identity(spec, reception.vocabulary.tokenizer))
        try:
            reader = RequestReader(
                tree["calls"], reception, spec.experts.count if spec.experts else 0
            )
            entries = [_loaded_entry(saved, reader) for saved in tree["groups"]]
            works = [_loaded_work(saved, reader) for saved in tree["submitted"]]
        except ArgumentError as error:
            raise StateFileError(f"this engine cannot go on with its groups: {error}") from error
        history = {
            digest: {place: Trajectory._make((*row, None)) for place, row in known.items()}
            for digest, known in tree["history"].items()
        }
    if works and state.tickets:
        raise EngineStateError(
            "the file has submitted groups, whose tickets could be confused with those that are "
            "open here; step() until the engine is no longer busy"
        )
    if tree["version"] > loop.version:
        loop.rename_version(tree["version"])
    if reception.seeds and tree["seeds"]:
        reception.seeds.setstate(tree["seeds"])
    loop.clear_cache()
    for digest, known in history.items():
        loop.history.add(digest, known)
    _restore_pending(state, tree, entries)
    state.tickets.last = max(state.tickets.last, tree["last_ticket"])
    for saved, work in zip(tree["submitted"], works, strict=True):
        (state.tickets.add_ended if saved["ended"] else state.tickets.open)(saved["ticket"], work)


def _saved_ticket(ticket: int, job: GroupJob, writer: RequestWriter) -> Tree:
    # One that has failed is tried again by the engine that loads it.
    saved = {"ticket": ticket, "ended": job.ended and job.error is None}
    if isinstance(job.work, EpisodeCall):
        return saved | {"episode": writer.episode(*job.work.requests)}
    assert isinstance(job.work, Call)
    return saved | {"group": writer.group(*job.work.requests)}


def _loaded_work(saved: Tree, reader: RequestReader) -> Work[Sequence[Group]]:
    if "episode" in saved:
        return EpisodeCall([reader.episode(saved["episode"])])
    return Call([reader.group(saved["group"])])


def _loaded_entry(saved: Tree, reader: RequestReader) -> Entry:
    return Entry(reader.group(saved), saved["data"], wave=saved["wave"], end_order=saved["ended"])


def _restore_pending(state: State, tree: Tree, entries: list[Entry]) -> None:
    collector = state.collector
    collector.last_version, collector.versions_per_call = tree["pace"]
    for entry in entries:
        if entry.end_order:  # the history has its rollouts already
            entry.group = entry.request.group(state.loop.policy)
            entry.group.data = entry.data
    collector.pending.clear()
    bounds = (saved["max_staleness"] for saved in tree["groups"])
    for bound, pairs in groupby(zip(bounds, entries, strict=True), key=itemgetter(0)):
        collector.pending.add(entry for _, entry in pairs)
        if bound is not None:  # those with a bound arrived first, and all have the same
            collector.pending.bound_staleness(bound)


def _upgrade_version_1(tree: Tree) -> None:
    tree |= {"pace": (None, 1), "submitted": [], "last_ticket": 0}
    started = False
    for saved in reversed(tree["groups"]):
        upgrade_group_of_version_1(saved)
        started |= bool(saved["ended"]) or any(len(r["versions"]) for r in saved["rollouts"])
        saved["wave"] = 0 if started else None
