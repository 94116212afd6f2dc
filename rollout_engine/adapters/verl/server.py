"""The Ray actor that holds a replica's engine."""

import json
import warnings
from typing import Any

from verl.utils import normalize_token_ids
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from rollout_engine import ArgumentError, WeightError
from rollout_engine.adapters.buckets import Bucket
from rollout_engine.adapters.samples import SampleNumbering
from rollout_engine.adapters.server import Server
from rollout_engine.adapters.settings import Settings, refuse, sampling_keywords
from rollout_engine.adapters.verl.address import http_settings, start_http
from rollout_engine.adapters.verl.config import (
    SAMPLE_KEY,
    refuse_without_numbering,
    rollout_setting,
)
from rollout_engine.adapters.verl.lora import MERGE_REMEDY, syncs_adapter_alone
from rollout_engine.adapters.verl.media import media_fields
from rollout_engine.adapters.verl.model import open_engine
from rollout_engine.config import MAX_SCALE
from rollout_engine.distributed.placement import Placement


class VerlServer:
    def __init__(self, config: Any, replica_rank: int, shares_devices: bool) -> None:
        self._config, self._rank, self._shares_devices = config, replica_rank, shares_devices

    async def load(self, model: Any, settings: Settings, placement: Placement) -> str | None:
        """Returns the HTTP address, as `host:port`."""
        http = http_settings(self._config, model, self._rank)
        self._settings, self._numbering = settings, SampleNumbering(settings, self._rank)
        model = omega_conf_to_dataclass(model, HFModelConfig)
        self._keeps_base, self._processor = syncs_adapter_alone(model), model.processor
        self._eos_token_id = model.tokenizer.eos_token_id  # which need not be the checkpoint's
        # verl looks for an image behind each of these ids, and fails if a response has one.
        self._banned = dict.fromkeys(get_vision_placeholder_token_ids(model.processor), -MAX_SCALE)
        self._server = Server(open_engine(self._config, model, settings, placement))
        self._http = await start_http(self._server, http) if http else None
        return self._http.url.removeprefix("http://") if self._http else None

    async def generate(
        self,
        request_id: str,
        prompt_ids: Any,
        sampling_params: dict[str, Any],
        image_data: list[Any] | None = None,
        video_data: list[Any] | None = None,
        mm_processor_kwargs: Any = None,
        **others: Any,
    ) -> TokenOutput:
        refuse({f"{name} in a request": value for name, value in others.items()})
        media = media_fields(self._processor, image_data, video_data, mm_processor_kwargs)
        config, tokens, params = self._config, normalize_token_ids(prompt_ids), {**sampling_params}
        wants_logprobs = params.pop("logprobs", False)
        if (sample := params.pop(SAMPLE_KEY, None)) is None:
            refuse_without_numbering(config, self._settings)
            sample = self._numbering.by_arrival(
                tokens, media, self._server.engine.version, config.n
            )
        if params.get("repetition_penalty", 1) == 1:  # verl sends 1, whatever its setting says
            params["repetition_penalty"] = config.repetition_penalty
        room = config.prompt_length + config.response_length - len(tokens)
        defaults = {
            "max_new_tokens": max(1, min(config.response_length, room)),
            "ignore_eos": config.ignore_eos,
        }
        sampling = defaults | sampling_keywords(params)
        if self._eos_token_id is not None and not sampling["ignore_eos"]:
            sampling["stop_token_ids"] = [*sampling.get("stop_token_ids", ()), self._eos_token_id]
        if self._banned:
            sampling["logit_bias"] = sampling.get("logit_bias", {}) | self._banned
        rollout = await self._server.sample(tokens, sampling, sample, media)
        # verl compares these with log-probabilities that it computes with the temperature alone.
        # Those after top-p or top-k would make every importance ratio too small.
        raw = rollout_setting(config, "logprobs_mode") == "raw_logprobs"
        logprobs = rollout.raw_logprobs if raw else rollout.tempered_logprobs
        return TokenOutput(
            token_ids=rollout.token_ids,
            log_probs=logprobs if wants_logprobs else None,
            routed_experts=rollout.routed_experts,
            stop_reason="aborted" if rollout.finish_reason == "aborted" else "completed",
            extra_fields={"global_steps": (rollout.versions or [self._server.engine.version])[-1]},
        )

    async def add_weights(
        self, bucket: Bucket, version: int | None, peft_config: Any = None
    ) -> None:
        """With `peft_config`, the update has LoRA's factors: alone, or with their unmerged base."""
        if version is None:  # validation sends the same weights again
            version = self._server.engine.version
        try:
            with bucket.opened() as tensors:
                await self._server.add_weights(
                    tensors, bucket.last, version, peft_config=peft_config, lora_merged=False
                )
        except (ArgumentError, WeightError) as error:
            if peft_config and self._keeps_base:
                error.add_note(f"To have verl send the whole model, {MERGE_REMEDY}.")
            raise
        if bucket.last and not rollout_setting(self._config, "disable_log_stats"):
            print("rollout_engine:", json.dumps(await self._server.stats()), flush=True)

    async def sleep(self) -> None:
        if self._shares_devices:
            await self.release_kv_cache()

    async def release_kv_cache(self) -> None:
        """And the weights, if an update of them all comes next."""
        if self._config.free_cache_engine and rollout_setting(self._config, "enable_sleep_mode"):
            await self._server.sleep(level=1 if self._keeps_base else 2)

    async def wake_up(self) -> None:
        await self._server.wake()

    async def resume_kv_cache(self) -> None:
        await self._server.wake()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._server.abort(reject_request)

    async def resume_generation(self) -> None:
        await self._server.resume()

    async def clear_kv_cache(self) -> None:
        """An update has already retired every cached prefix."""

    async def start_profile(self, **_: Any) -> None:
        """The engine's NVTX ranges are always on."""
        if self._config.profiler and self._config.profiler.tool == "torch":
            warnings.warn("torch's profiler does not record rollout_engine's servers", stacklevel=1)

    async def stop_profile(self) -> None:
        """Nothing was started."""
