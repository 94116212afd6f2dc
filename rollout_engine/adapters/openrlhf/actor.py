"""Has the calls of OpenRLHF's RolloutRayActor."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
import torch
from openrlhf.trainer.ray.vllm_engine import _load_agent_executor
from openrlhf.utils.agent import SingleTurnAgentExecutor
from transformers import AutoConfig

from rollout_engine import ArgumentError, Rollout, RolloutEngine
from rollout_engine.adapters.buckets import opened_on_gpu
from rollout_engine.adapters.noise import digest
from rollout_engine.adapters.openrlhf.stand_in import PyNcclCommunicator, StatelessProcessGroup
from rollout_engine.adapters.openrlhf.training_run import TrainingRun
from rollout_engine.adapters.pictures import with_digests
from rollout_engine.adapters.samples import Sample, SampleNumbering, drawing, next_turn
from rollout_engine.adapters.server import Server
from rollout_engine.adapters.settings import Settings, refuse, sampling_keywords
from rollout_engine.config import MAX_SCALE
from rollout_engine.server.rollout_text import rollout_text
from rollout_engine.vision.decoding import KINDS

_OF_THE_OUTPUT = ("logprobs", "skip_special_tokens", "include_stop_str_in_output")


class RolloutActor:
    def __init__(
        self, rank: int, gpus: list[Any] | None, agent_func_path: str | None, remote_rm_url: Any
    ) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus or ray.get_gpu_ids()))
        self._rank, self._single_turn = rank, not agent_func_path
        self._peers: list[Any] = []
        if agent_func_path:
            self._executor = _load_agent_executor(agent_func_path)
        else:
            self._executor = SingleTurnAgentExecutor(remote_rm_url)

    async def load(self, pretrain: str, settings: Settings, run: TrainingRun) -> None:
        self._engine = RolloutEngine.from_pretrained(pretrain, **settings.engine_options)
        self._server = Server(self._engine)
        self._run, self._numbering = run, SampleNumbering(settings, self._rank)
        # OpenRLHF looks for an image behind each of these ids, and fails if a response has one.
        config = AutoConfig.from_pretrained(pretrain) if run.max_images else None
        placeholders = {getattr(config, f"{kind}_token_id", None) for kind in KINDS} - {None}
        self._banned = dict.fromkeys(placeholders, -MAX_SCALE)

    async def meet(self, peers: list[Any]) -> None:
        """From now on each prompt has a home, which holds its earlier rollouts."""
        self._peers = peers

    async def generate_responses(
        self, prompt: str, num_samples: int = 1, **request: Any
    ) -> list[dict[str, Any]]:
        images = request.get("images")
        whole = prompt + repr(with_digests(images)) if images else prompt
        home = digest(list(whole.encode())) % len(self._peers) if self._peers else self._rank
        if home != self._rank:
            there = self._peers[home].generate_responses.remote(prompt, num_samples, **request)
            return list(await there)
        evaluation = self._run.is_evaluation((request["sampling_params"].temperature, num_samples))
        samples = self._numbering.take(
            whole, num_samples, self._engine.version, evaluation, alike=self._single_turn
        )

        async def execute(sample: Sample) -> Any:
            with drawing(sample):
                return await self._executor.execute(prompt=prompt, llm_engine=self, **request)

        return list(await asyncio.gather(*map(execute, samples)))

    async def generate(
        self, prompt_token_ids: list[int], sampling_params: Any, multi_modal_data: Any = None
    ) -> Any:
        media = self._media_fields(multi_modal_data or {})
        params = vars(sampling_params)
        sampling = sampling_keywords({k: v for k, v in params.items() if k not in _OF_THE_OUTPUT})
        if self._banned:
            sampling["logit_bias"] = sampling.get("logit_bias", {}) | self._banned
        sample = next_turn(prompt_token_ids) or self._numbering.by_arrival(
            prompt_token_ids, media, self._engine.version, group_size=1
        )
        rollout = await self._server.sample(prompt_token_ids, sampling, sample, media)
        output = SimpleNamespace(
            token_ids=rollout.token_ids,
            text=self._text(rollout, params),
            finish_reason=rollout.finish_reason,
            # OpenRLHF's own have the temperature alone, and it takes the ratio of the two.
            logprobs=[
                {token: SimpleNamespace(logprob=logprob)}
                for token, logprob in zip(rollout.token_ids, rollout.tempered_logprobs, strict=True)
            ],
        )
        return SimpleNamespace(prompt_token_ids=prompt_token_ids, outputs=[output])

    async def get_num_unfinished_requests(self) -> int:
        return self._server.unfinished

    async def stats(self) -> dict[str, int]:
        return await self._server.stats()

    async def sleep(self, level: int = 1) -> None:
        await self._server.sleep(level)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """It takes weights in its sleep."""
        if tags is None or "kv_cache" in tags:
            await self._server.wake()

    async def reset_prefix_cache(self) -> None:
        """The update that follows retires every cached prefix."""

    async def pause_generation(self) -> None:
        await self._server.pause()

    async def resume_generation(self) -> None:
        await self._server.resume()

    async def init_process_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: Any,
        use_ray: bool,
    ) -> None:
        self._receive: Callable[[torch.Tensor], None]
        if use_ray:
            from ray.util import collective

            collective.init_collective_group(world_size, rank_offset, backend, group_name)
            self._receive = partial(collective.broadcast, src_rank=0, group_name=group_name)
        else:
            config = self._engine.config
            group = StatelessProcessGroup.create(
                master_address,
                master_port,
                rank_offset,
                world_size,
                config.tensor_parallel_size - 1,
            )
            self._receive = partial(PyNcclCommunicator(group, config.device).broadcast, src=0)

    async def update_weight(
        self, name: str, dtype: torch.dtype, shape: torch.Size, empty_cache: bool = False
    ) -> None:
        """`empty_cache` marks an update's last tensor."""
        tensor = torch.empty(shape, dtype=dtype, device=self._engine.config.device)
        await asyncio.to_thread(self._receive, tensor)
        await self._add_weight(name, tensor, last=empty_cache)

    async def update_weight_cuda_ipc(
        self, name: str, ipc_handles: dict[str, Any], empty_cache: bool = False, **_: Any
    ) -> None:
        with opened_on_gpu(ipc_handles) as tensor:
            await self._add_weight(name, tensor, last=empty_cache)

    async def _add_weight(self, name: str, tensor: torch.Tensor, last: bool) -> None:
        """Versions are OpenRLHF's steps. A resumed run begins by sending its checkpoint."""
        version = max(self._engine.version + 1, self._run.resumed_step)
        await self._server.add_weights(
            [(name, tensor)], last, version, peft_config=self._run.peft_config
        )

    def _media_fields(self, data: dict[str, Any]) -> dict[str, Any]:
        refuse({f"{kind} in multi_modal_data": data[kind] for kind in data.keys() - {"image"}})
        images = data.get("image", [])
        images = list(images) if isinstance(images, list) else [images]  # an agent extends its list
        if len(images) > self._run.max_images:
            raise ArgumentError(
                f"a prompt has {len(images)} image{'s' * (len(images) > 1)}, but "
                f"--data.max_images_per_prompt is {self._run.max_images}"
            )
        return {"images": images} if images else {}

    def _text(self, rollout: Rollout, params: dict[str, Any]) -> str:
        stops = params.get("stop") or []
        return rollout_text(
            rollout,
            self._engine.tokenizer,
            [stops] if isinstance(stops, str) else stops,
            skip_special_tokens=params["skip_special_tokens"],
            keep_stop=params.get("include_stop_str_in_output", False),
        )
