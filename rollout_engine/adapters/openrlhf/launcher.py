"""Runs OpenRLHF's own command line with our actors in place of vLLM's. See docs/trainers.md."""

import argparse
import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rollout_engine.adapters.openrlhf import stand_in
from rollout_engine.adapters.openrlhf.training_run import TrainingRun
from rollout_engine.adapters.settings import Settings, refuse, require_version

_PREFIX = "--rollout_engine."


def launch(arguments: list[str]) -> None:
    require_version("openrlhf", "0.11.2", "0.12")
    options, theirs = split_arguments(arguments)
    stand_in.install()

    import openrlhf.trainer.ray
    import openrlhf.utils
    import ray
    from openrlhf.trainer.ray import ppo_actor

    from rollout_engine.adapters.openrlhf.placement import create_engines
    from rollout_engine.adapters.openrlhf.policy_actor import PolicyActor

    get_strategy = openrlhf.utils.get_strategy
    runs: list[TrainingRun] = []

    def note_arguments(args: Any) -> Any:
        """OpenRLHF calls this with all its flags, just before it makes the engines."""
        runs.append(TrainingRun.from_arguments(args))
        return get_strategy(args)

    openrlhf.utils.get_strategy = note_arguments
    openrlhf.trainer.ray.create_vllm_engines = lambda *arguments, **keywords: create_engines(
        options, runs[-1], *arguments, **keywords
    )
    ppo_actor.PolicyModelActor = ray.remote(num_gpus=1)(PolicyActor)
    ray.init = partial(_start_ray, ray.init)
    sys.argv[1:] = theirs
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")


def split_arguments(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Our options, and the arguments that are left. Refuses what it can before Ray starts."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in {word.partition("=")[0] for word in arguments if word.startswith(_PREFIX)}:
        parser.add_argument(
            name, dest=name.removeprefix(_PREFIX), type=_value, nargs="?", const=True
        )
    ours, rest = parser.parse_known_args(arguments)

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ds.load_in_4bit", dest="in_4_bits", action="store_true")
    parser.add_argument("--vllm.tensor_parallel_size", dest="ranks", type=int, default=1)
    parser.add_argument("--vllm.sync_with_ray", dest="with_ray", action="store_true")
    theirs, _ = parser.parse_known_args(rest)
    refuse(
        {
            "--ds.load_in_4bit": theirs.in_4_bits,
            "--vllm.sync_with_ray with tensor parallelism": theirs.with_ray and theirs.ranks > 1,
            f"{_PREFIX}tensor_parallel_size; set vLLM's": "tensor_parallel_size" in ours,
        }
    )
    options = vars(ours)
    Settings(options, {}).check_quantisation(False, "OpenRLHF's cannot be; choose another dtype")
    return options, rest


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _start_ray(init: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """OpenRLHF's modules import vLLM in every worker."""
    import ray

    from rollout_engine.distributed.ray_cluster import start_ray

    ray.init = init  # which `start_ray` calls
    hook = {"worker_process_setup_hook": f"{stand_in.__name__}.install"}
    options["runtime_env"] = (options.get("runtime_env") or {}) | hook
    return start_ray(*arguments, **options)
