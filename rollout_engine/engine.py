"""RolloutEngine: the public surface."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.core import saved_state
from rollout_engine.core.calls import Calls
from rollout_engine.core.collection import GroupFilter
from rollout_engine.core.jobs import Job, ProgressCallback
from rollout_engine.core.loop import Loop
from rollout_engine.core.state import State
from rollout_engine.core.stepping import new_scheduler, take_step
from rollout_engine.core.timeline import Timeline
from rollout_engine.core.update import UpdateOptions, WeightSource, WeightUpdate, update_weights
from rollout_engine.distributed.tensor_parallel import open_worker
from rollout_engine.errors import ArgumentError
from rollout_engine.forks import leave_inherited_threads
from rollout_engine.host import usable_cores
from rollout_engine.kernels.dtypes import dtype_name
from rollout_engine.kernels.layout import PAGE_SIZE
from rollout_engine.models.base_weights import BaseWeights
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.checkpoint import Checkpoint
from rollout_engine.models.pretrained import open_pretrained
from rollout_engine.models.spec import ModelSpec
from rollout_engine.outputs import Collected, Episode, Group, Stats
from rollout_engine.profiling import phase
from rollout_engine.requests.episode_call import in_groups
from rollout_engine.requests.prompts import Prompt, TokenIds
from rollout_engine.requests.reception import Capacity, Reception
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.runner.backends import choose_backend
from rollout_engine.runner.protocol import Holder, Site
from rollout_engine.runner.sizing import context_length, memory_fraction, scheduler_limits
from rollout_engine.scheduling.limits import Limits
from rollout_engine.speculation.history import History
from rollout_engine.validation import integer

logger = logging.getLogger(__name__)


class RolloutEngine:
    """Generates groups of rollouts. Make one with `from_pretrained` or `from_model`.

    A rollout depends on the weights, the prompt, the sampling parameters, the seed and its index,
    and on nothing else. Calls from several threads take turns.
    """

    @torch.inference_mode(False)  # or its tensors could not be written outside that mode
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        leave_inherited_threads()
        spec = ModelSpec.from_config(checkpoint.config)
        context = context_length(config, spec)
        if config.routed_experts and not spec.experts:
            raise ArgumentError("routed_experts is set, but the model has no experts")
        weights = checkpoint.weights(config.dtype)
        blueprint = weights.blueprint(spec)
        vocabulary, history = Vocabulary.of(checkpoint), History(config.history_tokens)
        holder = self._open_holder(config, blueprint)
        try:
            weights = weights.on(holder.site.backend)  # only now is a pool's back end known
            if weights.dtype != blueprint.dtype:
                blueprint = weights.blueprint(spec)
                holder.change_dtype(weights.dtype, keep_matrices=False)
            share = memory_fraction(config, self._owns_gpu(config, holder.site))
            config = replace(config, memory_fraction=share)
            limits = scheduler_limits(config, holder.site.room, blueprint, context)
            base_weights = BaseWeights()
            with phase("load"):
                weights.load(base_weights.recording(holder.write))
            holder.start(limits, context, vocabulary.unknown_ids)
        except BaseException:
            holder.close()
            raise

        self._config = replace(
            config,
            device=str(holder.site.device),
            backend=holder.site.backend,
            dtype=str(blueprint.dtype),
            kv_dtype=str(holder.site.kv_dtype),
            kv_cache_tokens=limits.pool_tokens,
            prefix_cache_tokens=limits.idle_pages * PAGE_SIZE,
            max_model_len=context,
            max_running=limits.max_running,
            max_step_tokens=limits.max_step_tokens,
            swap_tokens=limits.swap_pages * PAGE_SIZE,
            threads=config.threads or usable_cores(),
        )
        self.tokenizer = checkpoint.tokenizer

        sizes = context, limits.pool_tokens, spec.hidden_size, limits.max_step_tokens
        capacity = Capacity(*sizes, spec.route_shape if config.routed_experts else None)
        self._reception = Reception(vocabulary, capacity, history, config.seed)
        loop = self._new_loop(holder, blueprint, limits, history)
        self._state = State(blueprint, holder, loop, limits, weights.auto_dtype, base_weights)
        self._calls = Calls(self._state, self._reception)
        logger.info("loaded a %s model: %s", checkpoint.config.model_type, self.config)

    @property
    def config(self) -> EngineConfig:
        """The options in force, with the defaults filled in."""
        if self._config.dtype != (dtype := dtype_name(self._state.blueprint.dtype)):
            self._config = replace(self._config, dtype=dtype)  # an update has widened the weights
        return self._config

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "RolloutEngine":
        """Loads a model from the Hugging Face hub or a folder. `options` are `EngineConfig`'s.

        `hf_overrides` replaces fields of the model's `config.json`, as in vLLM.
        """
        config = EngineConfig.from_keywords(options, ["revision", "hf_overrides"])
        choose_backend(config)  # a missing GPU is reported before a download
        return cls(open_pretrained(name_or_folder, revision, hf_overrides), config)

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any = None, **options: Any) -> "RolloutEngine":
        """Copies the weights of a transformers model. `options` are `EngineConfig`'s."""
        config = EngineConfig.from_keywords(options)
        return cls(Checkpoint.from_model(model, tokenizer), config)

    def generate_group(
        self, prompt: Prompt, *, progress: ProgressCallback | None = None, **sampling: Any
    ) -> Group:
        """Samples `n` rollouts of one prompt. `sampling` are `SamplingParams`' keywords."""
        return self.generate_groups([prompt], progress=progress, **sampling)[0]

    def generate_groups(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: ProgressCallback | None = None,
        **sampling: Any,
    ) -> list[Group]:
        """One group for each prompt, in order. `n`, `seed` and `max_new_tokens` may be lists."""
        with self._state.turns.take():
            return self._state.loop.run(self._calls.generation(prompts, progress, sampling))

    def generate_hogwild(
        self,
        prompt: Prompt,
        workers: int | None = None,
        *,
        watch: Callable[[list[str]], object] | None = None,
        **keywords: Any,
    ) -> Episode:
        """One episode, whose workers see each other's tokens as they write; see docs/hogwild.md.

        After every step, `watch` gets each worker's text so far.
        """
        with self._state.turns.take():
            return self._state.loop.run(self._calls.one_episode(prompt, workers, watch, keywords))[
                0
            ]

    def generate_episodes(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: ProgressCallback | None = None,
        **keywords: Any,
    ) -> list[list[Episode]]:
        """`n` episodes of each prompt, in order. They share steps, and their prompt's pages."""
        with self._state.turns.take():
            episodes = self._state.loop.run(self._calls.episodes(prompts, progress, keywords))
        return in_groups(episodes, keywords.get("n"))

    def submit_hogwild(self, prompt: Prompt, workers: int | None = None, **keywords: Any) -> int:
        """`submit` for one episode."""
        return self._submit(partial(self._calls.one_episode, prompt, workers, None, keywords))

    def submit(self, prompt: Prompt, **sampling: Any) -> int:
        """Queues a group, and returns the ticket that it will have when `step` hands it out."""
        return self._submit(partial(self._calls.generation, [prompt], None, sampling))

    def step(self) -> list[Group]:
        """Returns the submitted groups that have ended, after a forward step if none had."""
        return self._state.tickets.handover.run(self._state.turns, self._calls.step, [])

    @property
    def busy(self) -> bool:
        """Whether `step` has yet to hand out a submitted group."""
        return bool(self._state.tickets)

    def abort(self, ticket: int) -> None:
        """The group comes out of the next `step` with what it has. Harmless if it has ended."""
        with self._state.turns.take():
            self._state.tickets.abort(ticket)

    def abort_all(self) -> None:
        """Ends every unfinished group with what it has."""
        with self._state.turns.take():
            self._state.collector.abort_all()
            self._state.loop.abort_all()

    def collect(
        self, prompts: Iterable[Prompt] = (), groups: int | None = None, **keywords: Any
    ) -> Collected:
        """Queues the prompts, and returns the first `groups` pending groups to finish.

        The rest go on in the next call. Beside the sampling keywords it takes `data`, `filter`,
        `max_in_flight`, `max_staleness` and `segment_tokens`; see docs/partial-rollouts.md.
        """
        take = partial(self._calls.collect, prompts, groups, keywords)
        return self._state.collector.pending.handover.run(self._state.turns, take, [])

    def drain(
        self, *, filter: GroupFilter | None = None, max_staleness: int | None = None
    ) -> Collected:
        """Finishes and returns every pending group."""
        return self.collect(filter=filter, max_staleness=max_staleness)

    @property
    def pending(self) -> int:
        """The groups that `collect` has taken and not yet returned, started or not."""
        return len(self._state.collector.pending)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes the pending and the submitted groups, and the history, whole or not at all."""
        with self._state.turns.take():
            saved_state.save_state(path, self._state, self._reception)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Brings them back, to an engine with none pending. `version` rises to the file's."""
        with self._state.turns.take():
            saved_state.load_state(path, self._state, self._reception)

    def score(
        self, prompt: Prompt, completion_ids: TokenIds, temperature: float = 1.0, **chat: Any
    ) -> list[float]:
        """The `tempered_logprobs` of a rollout with these tokens, under the current weights."""
        return self.score_batch([prompt], [completion_ids], temperature, **chat)[0]

    def score_batch(
        self,
        prompts: Iterable[Prompt],
        completions: Iterable[TokenIds],
        temperature: float = 1.0,
        **chat: Any,
    ) -> list[list[float]]:
        """`score` for each prompt and its completion. Repeated prompts share their pages."""
        with self._state.turns.take():
            return self._state.loop.run(
                self._calls.scoring(prompts, completions, temperature, chat)
            )

    @property
    def version(self) -> int:
        """Of the weights: 0 after loading, then one more for each update, or the one it gave."""
        return self._state.loop.version

    def update_weights(
        self,
        source: WeightSource,
        version: int | None = None,
        *,
        staged: bool = True,
        keep_kv: bool = False,
        peft_config: Any = None,
        lora_merged: bool | None = None,
    ) -> int:
        """Copies all the weights from a module, a mapping or a stream. Returns the new version.

        Unfinished rollouts go on under them, on recomputed keys and values unless `keep_kv`.
        With `staged=False` a stream is written in place, and a failure leaves no weights to serve.
        `peft_config` gives the scale of LoRA tensors in a mapping or a stream. `lora_merged` says
        whether its base weights include them, for when the engine cannot tell.
        """
        options = UpdateOptions(version, staged, keep_kv, peft_config, lora_merged)
        return update_weights(self._state, source, options)

    def begin_update(
        self,
        version: int | None = None,
        *,
        staged: bool = True,
        keep_kv: bool = False,
        peft_config: Any = None,
        lora_merged: bool | None = None,
    ) -> WeightUpdate:
        """`update_weights` for a stream that is pushed: `add` each tensor, then `commit`."""
        options = UpdateOptions(version, staged, keep_kv, peft_config, lora_merged)
        return WeightUpdate(self._state, options, self._state.turns.take)

    def sleep(self, level: int = 1) -> None:
        """Gives back the cache's memory, and at level 2 the weights'. Submitted groups are kept."""
        level = integer("level", level, 1, 2)
        with self._state.turns.take():
            self._state.sleep(level)

    def wake(self) -> None:
        """Harmless when awake. After level 2, `update_weights` comes first."""
        with self._state.turns.take():
            self._state.wake()

    @property
    def asleep(self) -> bool:
        return self._state.asleep

    def stats(self) -> Stats:
        """A snapshot. It never waits, so a callback or another thread may ask during a call."""
        return self._state.loop.scheduler.stats()

    @contextmanager
    def record_timeline(self) -> Iterator[Timeline]:
        """Notes when each rollout that is queued inside the `with` block starts and ends."""
        timeline, loop = Timeline(), self._state.loop
        loop.observers = [*loop.observers, timeline]  # a new list: a step may be reading the old
        try:
            yield timeline
        finally:
            loop.observers = [other for other in loop.observers if other is not timeline]

    def clear_cache(self) -> None:
        """Forgets the cached prefixes and the earlier rollouts."""
        with self._state.turns.take():
            self._state.loop.clear_cache()

    def close(self) -> None:
        """Frees the weights and the cache, and drops submitted groups. Twice is harmless."""
        if self._state.turns.lost_in_fork:  # it is the parent's to close
            return
        self._state.expect_close()
        with self._state.turns.take():
            self._state.close()

    def __enter__(self) -> "RolloutEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_holder(self, config: EngineConfig, blueprint: Blueprint) -> Holder:
        return open_worker(config, blueprint)

    def _owns_gpu(self, config: EngineConfig, site: Site) -> bool:
        """Whether nothing else needs room there. In this process, a trainer may."""
        return False

    def _new_loop(
        self, holder: Any, blueprint: Blueprint, limits: Limits, history: History
    ) -> Loop:
        scheduler = new_scheduler(self._config, holder.site, limits, history)
        return Loop(scheduler, partial(take_step, scheduler, holder), history)

    def _submit(self, make_job: Callable[[], Job[Sequence[Group]]]) -> int:
        state, ticket = self._state, None
        try:
            with state.turns.take():
                ticket = state.tickets.submit(make_job().work)
            return ticket
        except BaseException:
            if ticket:  # a Ctrl-C that was delayed, so the caller never learns of this ticket
                with state.turns.take():
                    state.tickets.discard(ticket)
            raise
