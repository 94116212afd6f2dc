"""Stands in for TRL's VLLMGeneration, whose way of gathering the weights it keeps."""

import inspect
from contextlib import nullcontext
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from accelerate.utils import gather_object, is_peft_model
from trl.generation.vllm_generation import VLLMGeneration

from rollout_engine import Group, Pruner, RolloutEngine
from rollout_engine.adapters.noise import NoiseLedger, digest
from rollout_engine.adapters.settings import Settings, refuse, sampling_keywords
from rollout_engine.training import is_converted_to_fp8

_HAS_SAMPLING_MASK = "return_sampling_mask" in inspect.signature(VLLMGeneration).parameters

Wanted = dict[int, tuple[list[int], int]]  # a prompt and its count, by its place in the batch


class Generation(VLLMGeneration):
    def __init__(self, trainer: Any, pruner: Pruner | None, options: dict[str, Any]) -> None:
        super().__init__(trainer.model, trainer.accelerator, trainer.processing_class)
        self._trainer, self._pruner = trainer, pruner
        self._rank = self.accelerator.process_index
        self._settings = _settings_of(trainer, options)
        self._sampling = _sampling_of(trainer)
        self._ledgers = {
            "train": NoiseLedger(self._settings, self._rank),
            "eval": NoiseLedger(Settings({}, {"seed": self._settings.config.seed}), self._rank),
        }
        self.engine = self._open_engine()
        self.groups: list[Group] = []
        """Of the last batch, from all processes, in its order."""
        self._has_weights = True
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=self.engine.config))
        self._rest()

    def _init_vllm(self) -> None:
        """The base's constructor calls it."""

    def sync_weights(self) -> None:
        step = self._trainer.state.global_step
        self.engine.update_weights(self._iter_named_params(), step, staged=False)
        self._has_weights = True

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """One completion for each prompt. TRL has repeated them."""
        refuse({"images": images and any(images)})
        if not self._has_weights:
            self.sync_weights()
        self.engine.wake()
        with profiler or nullcontext():
            if self._trainer.tools:  # each process takes its own number of turns
                first, groups = 0, self._run(_in_groups(prompts, num_generations))
            else:
                first, groups = self._rank * len(prompts), self._share(prompts, num_generations)
        self._rest()
        self.groups = [group for _, group in sorted(groups.items())]
        mine = [rollout for group in self.groups for rollout in group][first:][: len(prompts)]
        return (
            prompts,
            [rollout.token_ids for rollout in mine],
            [[[logprob] for logprob in rollout.logprobs] for rollout in mine],
            [[[token] for token in rollout.token_ids] for rollout in mine],
            *[None] * _HAS_SAMPLING_MASK,
        )

    def _share(self, prompts: list[list[int]], group_size: int) -> dict[int, Group]:
        """TRL cuts groups at the edges of its processes. Each engine here gets whole ones."""
        wanted = _in_groups(gather_object(prompts), group_size)
        processes, reuses = self.accelerator.num_processes, self._settings.reuses
        mine = {
            place: (prompt, n)
            for place, (prompt, n) in wanted.items()
            if (digest(prompt) if reuses else place) % processes == self._rank
        }
        return dict(gather_object(list(self._run(mine).items())))

    def _run(self, wanted: Wanted) -> dict[int, Group]:
        engine, mode = self.engine, "train" if self.model.training else "eval"
        ledger, pruner = self._ledgers[mode], self._pruner if mode == "train" else None
        before, places, groups = engine.stats(), {}, []
        try:
            for place, (prompt, n) in wanted.items():
                noise = ledger.keywords(
                    ledger.take(digest(prompt), n, engine.version, group_size=1)
                )
                places[engine.submit(prompt, n=n, pruner=pruner, **noise, **self._sampling)] = place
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

    def _rest(self) -> None:
        if self._trainer.args.vllm_enable_sleep_mode:
            self._has_weights = bool(self._trainer.tools)  # a sync needs every process
            self.engine.sleep(level=1 if self._has_weights else 2)

    def _open_engine(self) -> RolloutEngine:
        model, options = self.model, self._settings.engine_options
        if self._dist.is_fsdp or self._dist.is_zero3:  # this process lacks the whole model
            revision = (self._trainer.args.model_init_kwargs or {}).get("revision")
            return RolloutEngine.from_pretrained(model.name_or_path, revision=revision, **options)
        if not is_peft_model(model):
            return RolloutEngine.from_model(model, self._trainer._tokenizer, **options)
        model.merge_adapter()  # as for each sync, so that every kind of adapter works
        try:
            return RolloutEngine.from_model(model, self._trainer._tokenizer, **options)
        finally:
            model.unmerge_adapter()


def _settings_of(trainer: Any, options: dict[str, Any]) -> Settings:
    args, converted = trainer.args, is_converted_to_fp8(trainer.model)
    computed_in = "bfloat16" if args.bf16 else "float16" if args.fp16 else trainer.model.dtype
    device = trainer.accelerator.device
    settings = Settings(
        options,
        {
            "device": device if device.type == "cuda" else "cpu",
            "dtype": "fp8" if converted else computed_in,
            "device_fraction": args.vllm_gpu_memory_utilization,
            "max_model_len": args.vllm_max_model_length,
            "tensor_parallel_size": args.vllm_tensor_parallel_size,
            "seed": args.seed,
        },
    )
    settings.check_fp8(converted, "Call convert_to_fp8(trainer.model) first")
    sharded = settings.config.tensor_parallel_size > 1
    refuse({"tensor parallelism under several TRL processes": sharded and args.world_size > 1})
    return settings


def _sampling_of(trainer: Any) -> dict[str, Any]:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    params = {name: getattr(trainer, name) for name in names}
    params["max_new_tokens"] = trainer.max_completion_length
    params["stop_token_ids"] = [token for token in trainer.eos_token_ids if token is not None]
    return sampling_keywords(params | (trainer.args.generation_kwargs or {}))


def _in_groups(prompts: list[list[int]], size: int) -> Wanted:
    runs = [(prompt, len(list(copies))) for prompt, copies in groupby(prompts)]
    groups = [(prompt, min(size, n - i)) for prompt, n in runs for i in range(0, n, size)]
    return dict(enumerate(groups))
