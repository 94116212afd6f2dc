"""Lets a trainer with `use_vllm=True` be built without starting vLLM, or having it."""

from typing import Any

from trl.generation.vllm_generation import VLLMGeneration
from trl.import_utils import is_vllm_available
from trl.trainer import grpo_trainer, rloo_trainer

from rollout_engine.adapters.settings import refuse

SERVER_MODE = "vllm_mode='server', since the engine runs in the training processes; use 'colocate'"


class LazyVLLM(VLLMGeneration):
    """Starts colocated vLLM at its first use, which never comes if the engine has replaced it."""

    started = False

    @classmethod
    def install(cls) -> None:
        for module in (grpo_trainer, rloo_trainer):
            if module.VLLMGeneration is VLLMGeneration:  # another library's replacement stays
                module.VLLMGeneration = cls

    def _init_vllm(self) -> None:
        """The base's constructor calls it."""
        if not is_vllm_available():
            refuse({SERVER_MODE: self.mode == "server"})
            # Only the engine can serve, so TRL need not warn that vLLM has no sampling mask.
            self.return_sampling_mask = True
        if self.mode != "colocate":
            self._start()

    def sync_weights(self) -> None:
        self._start()
        super().sync_weights()

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        self._start()
        return super().generate(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name == "llm":  # scripts reach into vLLM through it
            self._start()
        return object.__getattribute__(self, name)

    def _start(self) -> None:
        if not self.started:
            super()._init_vllm()
            self.started = True
