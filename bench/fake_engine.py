"""The real engine around a runner that stands in for a GPU."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout_engine.cache.limits import Limits
from rollout_engine.engine.sync_engine import RolloutEngine
from rollout_engine.models.config import ModelConfig
from rollout_engine.scheduler.interface import SchedulerInterface, Stepper
from rollout_engine.scheduler.ordering import LongestFirst
from rollout_engine.scheduler.scheduler import Scheduler
from rollout_engine.speculation.history import History
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.worker.executor import ModelRunner
from rollout_engine.worker.step_runner import StepRunner

CONTEXT = 2**16


def tiny_model(vocab_size: int = 1024, eos_token_id: int | None = None) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "llama",
        vocab_size=vocab_size,
        num_hidden_layers=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=eos_token_id,
        **sizes,
    )
    return AutoModelForCausalLM.from_config(config)


def engine_around(
    runner: ModelRunner, limits: Limits, model: Any, tokenizer: Any = None, overlap: bool = False
) -> RolloutEngine:
    """The model is loaded but never run. Nothing is drafted."""

    class Engine(RolloutEngine):
        def _new_scheduler(
            self,
            executor: Any,
            model_config: ModelConfig,
            own_limits: Limits,
            history: History,
            vocabulary: Vocabulary,
        ) -> tuple[SchedulerInterface, Stepper]:
            scheduler = Scheduler(limits, None, LongestFirst(history.longest))
            return scheduler, StepRunner(scheduler, runner, overlap)

    return Engine.from_model(
        model,
        tokenizer,
        device="cpu",
        kv_cache_tokens=CONTEXT,
        max_running=limits.max_running,
        history_tokens=0,
    )
