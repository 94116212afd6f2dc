"""TRL's settings as the engine's, and those that the engine cannot obey."""

import inspect
from typing import Any

from accelerate.utils import DistributedType
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

from rollout_engine import EngineConfig, Pruner, SamplingParams
from rollout_engine.adapters.settings import Settings, refuse, sampling_keywords
from rollout_engine.adapters.trl.exact_limits import obstacles_to_exact_mode
from rollout_engine.adapters.trl.lazy_vllm import SERVER_MODE, LazyVLLM
from rollout_engine.training import is_converted_to_fp8

TRL_HAS_SAMPLING_MASK = "return_sampling_mask" in inspect.signature(VLLMGeneration).parameters
SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

# TRL pads a batch's masks into one tensor of int64, so this is 4 GiB.
_MOST_MASK_ENTRIES = 2**29
_BAN = -100  # the logit_bias that TRL itself gives a placeholder, in its later releases


def refuse_unsupported(
    trainer: Any, pruner: Pruner | None, config: EngineConfig, exact: bool
) -> None:
    args, backend = trainer.args, getattr(trainer, "vllm_generation", None)
    replaceable = backend is None or (isinstance(backend, LazyVLLM) and not backend.started)
    server = args.use_vllm and args.vllm_mode == "server"
    in_use = {
        "a trainer whose generation engine has started; import rollout_engine.adapters.trl "
        "before building the trainer, and call use_rollout_engine once": not (
            replaceable or server
        ),
        SERVER_MODE: server,
        "vllm_model_impl": args.use_vllm and args.vllm_model_impl not in ("auto", "vllm"),
        "tensor parallelism under several TRL processes": (
            config.tensor_parallel_size > 1 and args.world_size > 1
        ),
    }
    sampling = SamplingParams(
        **_keywords(trainer, args.generation_kwargs or {}, args.vllm_structured_outputs_regex)
    )
    in_use |= _obstacles_in_sampling(trainer, sampling, exact)
    if exact:
        in_use |= obstacles_to_exact_mode(trainer, config)
    if isinstance(trainer, GRPOTrainer):
        loss, per_sequence = trainer.loss_type, "sequence" in args.vllm_importance_sampling_mode
        in_use |= {
            "rollout_func, which would bypass it": trainer.rollout_func,
            "loss_type='vespo' with a vllm_importance_sampling_mode for sequences": (
                loss == "vespo" and _corrects(trainer) and per_sequence and not exact
            ),
            f"a pruner with loss_type={loss!r}": pruner and loss in ("bnpo", "vespo"),
            "a pruner with tools": pruner and trainer.tools,
        }
    else:
        in_use["a pruner with RLOOTrainer"] = pruner
    refuse(in_use)


def engine_settings(trainer: Any, options: dict[str, Any], exact: bool) -> Settings:
    args, converted = trainer.args, is_converted_to_fp8(trainer.model)
    device = trainer.accelerator.device
    settings = Settings(
        options,
        {
            "device": device if device.type == "cuda" else "cpu",
            "dtype": "fp8" if converted else _compute_dtype(trainer),
            "device_fraction": args.vllm_gpu_memory_utilization,
            "max_model_len": args.vllm_max_model_length,
            "tensor_parallel_size": args.vllm_tensor_parallel_size,
            "seed": args.seed,
            "language_model_only": not trainer._is_vlm,
        },
    )
    if not exact:
        remedy = "Pass exact=True, call convert_to_fp8(trainer.model) first"
        settings.check_quantisation(converted, remedy)
    return settings


def sampling_of(generation: VLLMGeneration, trainer: Any, exact: bool) -> dict[str, Any]:
    """From `generation`'s attributes, which scripts change between steps as they do for vLLM."""
    keywords = _keywords(
        generation, generation.generation_kwargs, generation.structured_outputs_regex
    )
    checked = SamplingParams(**keywords)
    refuse(_obstacles_in_sampling(trainer, checked, exact))
    eos_ids = [] if checked.ignore_eos else trainer.eos_token_ids
    keywords["stop_token_ids"] = [*checked.stop_token_ids, *(t for t in eos_ids if t is not None)]
    if placeholders := _placeholder_ids(trainer):
        keywords["logit_bias"] = {**(checked.logit_bias or {}), **dict.fromkeys(placeholders, _BAN)}
    keywords["sampling_mask"] = _corrects(trainer) and _can_take_mask(trainer, checked)
    return keywords


def _keywords(owner: Any, generation_kwargs: dict[str, Any], regex: str | None) -> dict[str, Any]:
    """`owner` is the trainer or its generation, which name these settings alike."""
    params = {name: getattr(owner, name) for name in SAMPLING_SETTINGS}
    params |= {"max_new_tokens": owner.max_completion_length, "regex": regex}
    return sampling_keywords(params | generation_kwargs)


def _placeholder_ids(trainer: Any) -> set[int]:
    """The trainer's pass would fail on one that was sampled, since no picture fills it."""
    names = ("image_token_id", "video_token_id") if trainer._is_vlm else ()
    found = (getattr(trainer.model.config, name, None) for name in names)
    return {token for token in found if token is not None}


def _obstacles_in_sampling(trainer: Any, params: SamplingParams, exact: bool) -> dict[str, object]:
    masks_off_policy = getattr(trainer, "off_policy_mask_threshold", None) is not None
    compares = exact or _corrects(trainer) or masks_off_policy
    return {
        f"sampling at temperature {params.temperature} while TRL's importance sampling "
        f"assumes {trainer.temperature}; set the config's temperature, and none in "
        "generation_kwargs": compares and params.temperature != trainer.temperature,
        # Exact mode switches the trainer's correction off, so the config says what was asked for.
        "exact=True with top_k, top_p or min_p while TRL trains the truncated policy; set "
        "vllm_importance_sampling_correction=False to train the whole one": (
            exact and _corrects(trainer.args) and _can_take_mask(trainer, params)
        ),
    }


def _compute_dtype(trainer: Any) -> Any:
    """Asks Accelerate, whose launcher can turn mixed precision on without the trainer's config."""
    accelerator = trainer.accelerator
    casts = accelerator.native_amp or accelerator.distributed_type == DistributedType.DEEPSPEED
    if not casts or accelerator.mixed_precision == "no":
        return trainer.model.dtype
    return "float16" if accelerator.mixed_precision == "fp16" else "bfloat16"


def _corrects(trainer_or_config: Any) -> bool:
    return bool(getattr(trainer_or_config, "vllm_importance_sampling_correction", False))


def _can_take_mask(trainer: Any, params: SamplingParams) -> bool:
    """Whether TRL can recompute the sampled distribution from the ids that truncation kept."""
    args, top_k = trainer.args, max(params.top_k or 0, 0)
    truncated = params.temperature > 0 and (top_k > 0 or params.top_p < 1 or params.min_p > 0)
    penalised = (
        params.repetition_penalty != 1
        or params.presence_penalty
        or params.frequency_penalty
        or set(params.logit_bias or ()) - _placeholder_ids(trainer)
    )
    if not (TRL_HAS_SAMPLING_MASK and truncated) or penalised:
        return False
    # Without top-k, a single flat distribution widens the whole batch's mask to the vocabulary.
    # The worst case decides, so that the objective does not change from one batch to the next.
    rows = max(args.generation_batch_size // args.world_size, args.per_device_eval_batch_size)
    config = trainer.model.config.get_text_config()
    length = params.max_new_tokens or config.max_position_embeddings
    return bool(top_k or rows * length * config.vocab_size <= _MOST_MASK_ENTRIES)
