"""Stands in for TRL's VLLMGeneration, whose way of gathering sharded weights it keeps."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from transformers import TrainerCallback
from trl.generation.vllm_generation import VLLMGeneration

from rollout_engine import Group, Pruner, Rollout, RolloutEngine
from rollout_engine.adapters.noise import NoiseLedger
from rollout_engine.adapters.settings import Settings, refuse
from rollout_engine.adapters.trl.prompts import TrlPrompt, Wanted, in_groups, read_prompts
from rollout_engine.adapters.trl.translation import (
    SAMPLING_SETTINGS,
    TRL_HAS_SAMPLING_MASK,
    sampling_of,
)
from rollout_engine.adapters.trl.weight_sync import WeightSync
from rollout_engine.models.vision import VisionConfig
from rollout_engine.training import cache_features
from rollout_engine.training.feature_caching import FeatureCaching
from rollout_engine.weights.modules import transformers_model

_POOLED_TILES = "a tool's pictures with SmolVLM, since TRL gives all rows' tiles to the first row"


class Sampled(NamedTuple):
    """The rows of a batch that are this process's. A tool's tokens have a log-probability of 0."""

    prompts: list[list[int]]
    completions: list[list[int]]
    logprobs: list[list[float]]


class Generation(VLLMGeneration, TrainerCallback):
    def __init__(
        self, trainer: Any, pruner: Pruner | None, settings: Settings, exact: bool
    ) -> None:
        super().__init__(
            trainer.model,
            trainer.accelerator,
            trainer.processing_class,
            max_completion_length=trainer.max_completion_length,
            generation_kwargs=trainer.args.generation_kwargs,
            structured_outputs_regex=trainer.args.vllm_structured_outputs_regex,
            **{name: getattr(trainer, name) for name in SAMPLING_SETTINGS},
        )
        self._trainer, self._pruner, self._settings, self._exact = trainer, pruner, settings, exact
        self._rank = self.accelerator.process_index
        self._runs = 0  # calls of `train` that have ended
        self._ledgers = self._new_ledgers()
        # Where TRL's walk is used, it merges adapters, which exact mode does not.
        gather = None if exact else self._iter_named_params
        self._weights = WeightSync(trainer, settings.config, gather)
        self.engine: RolloutEngine = self._weights.engine
        self.feature_caching: FeatureCaching | None = None
        """The policy's, if it has a tower. It counts the pictures that its passes have encoded."""
        self.groups: list[Group] = []
        """Of the last batch, from all processes, in its order. Only this one's have `media`."""
        self.sampled = Sampled([], [], [])
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self.engine.config))
        self._tool_loop = trainer._tool_call_loop if getattr(trainer, "tools", None) else None
        self._in_tool_loop = False
        self._sleep(level=2)

    def _init_vllm(self) -> None:
        """The base's constructor calls it."""

    def install(self) -> None:
        trainer = self._trainer
        # TRL takes a backend, and corrects for its sampler, only on the path that it has for vLLM.
        trainer.use_vllm, trainer.vllm_mode, trainer.vllm_generation = True, "colocate", self
        trainer._last_loaded_step = _EveryStep()
        trainer.add_callback(self._weights)
        trainer.add_callback(self)
        if self._tool_loop:
            trainer._tool_call_loop = self._run_tool_loop
        self.feature_caching = self._share_features(trainer.model)
        if trainer.ref_model is not None and self._share_features(trainer.ref_model):
            trainer.ref_model.requires_grad_(False)  # TRL never trains it, but does not freeze it

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Another `train` counts its steps from 0 again, and must not get the same noise."""
        self._runs += 1
        self._ledgers = self._new_ledgers()

    def sync_weights(self) -> None:
        """Brings the engine up to date, unless it is. Every process must call it."""
        self._weights.in_all_processes()

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """One completion for each prompt. TRL has repeated them."""
        rows = read_prompts(prompts, images)
        sampling = sampling_of(self, self._trainer, self._exact)
        if not self._in_tool_loop:
            self.sync_weights()
        RolloutEngine.wake(self.engine)  # without checking the weights again
        with profiler or nullcontext():
            if self._in_tool_loop:
                first, groups = 0, self._run(in_groups(rows, num_generations), sampling)
            else:
                first, groups = self._share(rows, num_generations, sampling)
        self._sleep(level=1 if self._tool_loop else 2)
        self.groups = [group for _, group in sorted(groups.items())]
        mine = [rollout for group in self.groups for rollout in group][first:][: len(prompts)]
        masks = [list(r.sampling_mask or ()) for r in mine] if sampling["sampling_mask"] else None
        turn = Sampled(prompts, [r.token_ids for r in mine], list(map(_as_trl_computes, mine)))
        if not self._in_tool_loop:
            self.sampled = turn
        return (
            prompts,
            turn.completions,
            [[[logprob] for logprob in logprobs] for logprobs in turn.logprobs],
            [[[token] for token in rollout.token_ids] for rollout in mine],
            *([masks] if TRL_HAS_SAMPLING_MASK else []),
        )

    def _share_features(self, model: Any) -> FeatureCaching | None:
        """With the model's own passes, for as long as its tower is frozen."""
        config, inner = self.engine.config, transformers_model(model)
        caches = config.feature_cache_bytes and not config.language_model_only
        if not (caches and inner and VisionConfig.of(inner.config)):
            return None
        return cache_features(model, self.engine, config.feature_cache_bytes)

    def _run_tool_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """Each process takes its own number of turns here, so none may wait for the others."""
        assert self._tool_loop
        self._in_tool_loop = True
        try:
            result = self._tool_loop(*arguments, **keywords)
            _, _, completions, logprobs, *_, pictures = result
            vision = VisionConfig.of(self.model.config)
            refuse({_POOLED_TILES: vision and vision.tiled and any(pictures)})
            self.sampled = Sampled(self.sampled.prompts, completions, logprobs)
            return result
        finally:
            self._in_tool_loop = False
            self._sleep(level=2)

    def _share(
        self, prompts: list[TrlPrompt], group_size: int, sampling: dict[str, Any]
    ) -> tuple[int, dict[int, Group]]:
        """TRL cuts groups at the edges of its processes. Each engine here gets whole ones.

        Returns where this process's rollouts start, and the groups of all.
        """
        reuses = self._settings.reuses
        parts = gather_object([prompts if reuses else [p.without_pixels() for p in prompts]])
        parts[self._rank] = prompts
        holders = [rank for rank, part in enumerate(parts) for _ in part]
        wanted = in_groups([prompt for part in parts for prompt in part], group_size)
        mine = {}
        for place, (row, group) in enumerate(wanted.items()):
            if reuses:  # the engine that has its history
                rank = group.prompt.key % len(parts)
            else:  # pictures stay where the trainer's pass will want their features
                rank = holders[row] if group.prompt.picture_hashes else place % len(parts)
            if rank == self._rank:
                mine[row] = group
        own = self._run(mine, sampling)
        of_all = gather_object([(row, replace(group, media=None)) for row, group in own.items()])
        return sum(map(len, parts[: self._rank])), dict(of_all) | own

    def _run(self, wanted: Wanted, sampling: dict[str, Any]) -> dict[int, Group]:
        engine, mode = self.engine, "train" if self._trainer.model.training else "eval"
        ledger, pruner = self._ledgers[mode], self._pruner if mode == "train" else None
        before, places, groups = engine.stats(), {}, []
        try:
            for row, (prompt, n) in wanted.items():
                noise = ledger.keywords(ledger.take(prompt.key, n, engine.version, group_size=1))
                # The base's method, since the weights have been checked for this batch.
                ticket = RolloutEngine.submit(
                    engine, prompt.for_the_engine(), n=n, pruner=pruner, **noise, **sampling
                )
                places[ticket] = row
            while engine.busy:
                groups += [group for group in engine.step() if group.ticket in places]
        finally:
            for ticket in places:
                engine.abort(ticket)  # harmless if it has ended
        after, rollouts = engine.stats(), [rollout for group in groups for rollout in group]
        for name, count in (
            ("accepted_tokens", after.accepted_tokens - before.accepted_tokens),
            ("reused_tokens", sum(rollout.reused_tokens for rollout in rollouts)),
            ("pruned_rollouts", after.pruned_rollouts - before.pruned_rollouts),
        ):
            self._trainer._metrics[mode][f"rollout_engine/{name}"].append(count)
        return {places[group.ticket or 0]: group for group in groups}

    def _new_ledgers(self) -> dict[str, NoiseLedger]:
        """Every run, mode and process has a stream of noise of its own."""
        processes = self.accelerator.num_processes
        stream = 2 * self._runs * processes + self._rank
        return {
            "train": NoiseLedger(self._settings, stream),
            "eval": NoiseLedger(self._settings.without_reuse(), stream + processes),
        }

    def _sleep(self, level: int) -> None:
        if self._trainer.args.vllm_enable_sleep_mode:
            self._weights.sleep(level)


class _EveryStep:
    """Equals any step, so TRL leaves syncing to `generate`, which notices more than a new step."""

    def __eq__(self, step: object) -> bool:
        return True


def _as_trl_computes(rollout: Rollout) -> list[float]:
    """TRL divides its own probabilities by these, and it applies only temperature and the mask."""
    return rollout.tempered_logprobs if rollout.sampling_mask is None else rollout.logprobs
