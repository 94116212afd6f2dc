"""Makes the requests of verl's agent loops say which sample they are.

The manager sees every prompt of a step, so it numbers the samples. Its workers attach a sample to
each request, after the agent loop has made it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from copy import copy
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack
from verl.experimental.agent_loop import AgentLoopManager
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.utils import normalize_token_ids
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.ray_utils import auto_await
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient

from rollout_engine.adapters.pictures import with_digests
from rollout_engine.adapters.samples import Sample, SampleNumbering, drawing, next_turn
from rollout_engine.adapters.verl.config import ROUTERS, SAMPLE_KEY, settings_of

_COLUMN = "rollout_engine_samples"
_SAME_FIRST_REQUEST = ("single_turn_agent", "tool_agent")  # for every sample of a prompt
_start_workers = AgentLoopManager._init_agent_loop_workers


class _Samples:
    """Of one row of a batch. tensordict and numpy would take a bare list for another dimension."""

    def __init__(self, by_session: list[Sample]) -> None:
        self.by_session = by_session


def number_samples() -> None:
    """Extends verl's own managers, since some trainers pick theirs before we can name another."""
    AgentLoopManager._init_agent_loop_workers = _start_and_extend_workers


async def _start_and_extend_workers(manager: Any) -> None:
    await _start_workers(manager)
    rollout = manager.rollout_config
    if rollout.name != "rollout_engine" or rollout.agent.get("agent_loop_manager_class"):
        return
    numbering = _Numbering(manager)
    uses_queue = isinstance(manager, AgentLoopManagerTQ)
    manager.generate_sequences = numbering.by_prompt if uses_queue else numbering.by_sample
    workers = manager.agent_loop_workers
    await asyncio.gather(*(worker.__ray_call__.remote(_send_samples) for worker in workers))


def _send_samples(worker: Any) -> None:
    """Runs in each of the manager's workers."""
    worker._run_agent_loop = partial(_run_agent_loop, worker._run_agent_loop)
    worker.llm_client = client = copy(worker.llm_client)
    client.generate = partial(_generate, client.generate, worker.rollout_config.full_determinism)


async def _run_agent_loop(run: Callable[..., Awaitable[Any]], *arguments: Any, **row: Any) -> Any:
    samples = row.pop(_COLUMN, None)  # the fully asynchronous trainer goes around the manager
    with drawing(samples.by_session[row.get("session_id", 0)]) if samples else nullcontext():
        return await run(*arguments, **row)


async def _generate(
    generate: Callable[..., Awaitable[Any]],
    shared_ids: bool,
    request_id: str,
    *,
    prompt_ids: Any,
    sampling_params: dict[str, Any],
    **keywords: Any,
) -> Any:
    if sample := next_turn(normalize_token_ids(prompt_ids)):
        sampling_params = {**sampling_params, SAMPLE_KEY: sample}
        if shared_ids:  # routers keep an id on one replica, and verl gives all samples the same
            request_id = f"{request_id}-{sample.seed}-{sample.epoch}-{sample.index}"
    return await generate(
        request_id, prompt_ids=prompt_ids, sampling_params=sampling_params, **keywords
    )


class _Numbering:
    """Adds a column of samples to each batch on its way to the manager."""

    def __init__(self, manager: Any) -> None:
        self._generate_sequences = manager.generate_sequences
        self._rollout = rollout = omega_conf_to_dataclass(manager.rollout_config)
        self._numbering = SampleNumbering(settings_of(rollout, manager.model_config))
        # Other clients and routers may spread the siblings, and each replica would draw them all.
        self._keeps_groups = (
            type(manager.llm_client) in (LLMServerClient, FullyAsyncLLMServerClient)
            and rollout.router_config_path in ROUTERS.values()
            and not rollout.agent.agent_loop_config_path
        )

    def _take(
        self, prompt: Any, agent: str | None, n: int, step: int, validation: bool
    ) -> list[Sample]:
        agent = agent or self._rollout.agent.default_agent_loop
        alike = self._keeps_groups and agent in _SAME_FIRST_REQUEST
        return self._numbering.take(repr(with_digests(list(prompt))), n, step, validation, alike)

    def by_prompt(self, prompts: Any) -> None:
        """For verl's default trainer, where a row stands for all the samples of a prompt."""

        def column(name: str, default: Any = None) -> list[Any]:
            if name not in prompts:
                return [default] * len(prompts)
            values = prompts.get(name)
            return (
                [values.data] * len(prompts) if type(values) is NonTensorData else values.tolist()
            )

        validation = bool(column("validate")[0])
        n = (self._rollout.val_kwargs if validation else self._rollout).n
        rows = zip(
            column("raw_prompt"),
            column("agent_name"),
            column("__rollout_n__", n),
            column("global_steps"),
            strict=True,
        )
        prompts = prompts.copy()
        prompts[_COLUMN] = NonTensorStack(
            *(NonTensorData(_Samples(self._take(*row, validation))) for row in rows)
        )
        self._generate_sequences(prompts)

    @auto_await
    async def by_sample(self, prompts: Any) -> Any:
        """For `trainer.use_v1=False`, where a row is one sample."""
        columns, rows = prompts.non_tensor_batch, range(len(prompts))
        step, validation = prompts.meta_info["global_steps"], prompts.meta_info.get("validate")

        def request_of(row: int) -> list[Any]:
            names = ("agent_name", "uid", "__do_sample__")
            others = [columns[name][row] if name in columns else None for name in names]
            return [with_digests(list(columns["raw_prompt"][row])), *others]

        samples: list[Sample] = []
        for (prompt, agent, *_), copies in groupby(rows, request_of):
            samples += self._take(prompt, agent, len(list(copies)), step, bool(validation))
        prompts = prompts.select(non_tensor_batch_keys=list(columns))
        prompts.non_tensor_batch[_COLUMN] = np.array([_Samples([sample]) for sample in samples])
        return await self._generate_sequences(prompts)
