"""Starts the actors, on GPUs of their own or on the trainer's."""

from typing import Any

import ray
from openrlhf.trainer.ray.utils import get_bundle_indices
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_engine.adapters.openrlhf.actor import RolloutActor
from rollout_engine.adapters.openrlhf.training_run import TrainingRun
from rollout_engine.adapters.settings import Settings, refuse

_SHARE = 0.2  # of a bundle, which is what OpenRLHF's colocated models leave for vLLM
_CONCURRENT_CALLS = 1 << 16  # an update must not queue behind requests that wait for it


def create_engines(
    options: dict[str, Any],
    run: TrainingRun,
    num_engines: int,
    tensor_parallel_size: int,
    pretrain: str,
    seed: int,
    full_determinism: bool,
    enable_prefix_caching: bool,
    enforce_eager: bool,
    max_model_len: int,
    shared_pg: Any = None,
    gpu_memory_utilization: float | None = None,
    vllm_enable_sleep: bool = False,
    logprobs_mode: str | None = None,
    agent_func_path: str | None = None,
    remote_rm_url: Any = None,
    max_images_per_prompt: int = 0,
) -> list[Any]:
    """After the first two, it has the arguments of `create_vllm_engines`."""
    derived = {
        "dtype": run.dtype,
        "tensor_parallel_size": tensor_parallel_size,
        "seed": seed,
        "cuda_graphs": not enforce_eager,
        "max_model_len": max_model_len,
        "device_fraction": gpu_memory_utilization,
        "language_model_only": not max_images_per_prompt,
    }
    settings, loading = Settings(options, derived), []
    run.check(settings)
    varies = full_determinism and not settings.config.batch_invariant
    refuse({"--train.full_determinism_enable with batch_invariant=False": varies})
    actors: list[Any] = []
    for rank in range(num_engines):
        resources, gpus = _place(shared_pg, rank, tensor_parallel_size)
        actor = ray.remote(RolloutActor).options(max_concurrency=_CONCURRENT_CALLS, **resources)
        actors.append(actor.remote(rank, gpus, agent_func_path, remote_rm_url))
        loading.append(actors[-1].load.remote(pretrain, settings, run))
    ray.get(loading)
    if settings.reuses:
        ray.get([actor.meet.remote(actors) for actor in actors])
    if vllm_enable_sleep:
        ray.get([actor.sleep.remote() for actor in actors])
    return actors


def _place(shared_pg: Any, rank: int, size: int) -> tuple[dict[str, Any], list[Any] | None]:
    """An actor's resources, and the GPUs that it uses if they are more than Ray gives it."""
    if shared_pg is None:
        return {"num_cpus": 1, "num_gpus": size if ray.cluster_resources().get("GPU") else 0}, None
    shares = [
        {
            "num_cpus": _SHARE,
            "num_gpus": _SHARE,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(shared_pg, bundle),
        }
        for bundle in (get_bundle_indices(shared_pg, rank, size) if size > 1 else [rank])
    ]
    gpu_of_bundle = ray.remote(lambda: ray.get_gpu_ids()[0])
    return shares[0], ray.get([gpu_of_bundle.options(**share).remote() for share in shares])
