"""Runs OpenRLHF's own command line with our actors in place of vLLM's. See docs/openrlhf.md."""

import argparse
import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from rollout_engine.adapters.openrlhf import stand_in
from rollout_engine.adapters.settings import Settings, refuse, require_version

_PREFIX = "--rollout_engine."


def launch(arguments: list[str]) -> None:
    require_version("openrlhf", "0.11.2", "0.12")
    options, theirs = split_arguments(arguments)
    stand_in.install()

    import openrlhf.trainer.ray
    import ray

    from rollout_engine.adapters.openrlhf.placement import create_engines

    openrlhf.trainer.ray.create_vllm_engines = partial(create_engines, options)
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
    parser.add_argument("--ds.lora.rank", dest="lora", type=int)
    parser.add_argument("--data.max_images_per_prompt", dest="images", type=int)
    parser.add_argument("--vllm.tensor_parallel_size", dest="ranks", type=int, default=1)
    parser.add_argument("--vllm.sync_with_ray", dest="with_ray", action="store_true")
    parser.add_argument("--ds.param_dtype", dest="dtype", default="bf16")
    theirs, _ = parser.parse_known_args(rest)
    refuse(
        {
            "--ds.lora.rank": theirs.lora,
            "--data.max_images_per_prompt": theirs.images,
            "--vllm.sync_with_ray with tensor parallelism": theirs.with_ray and theirs.ranks > 1,
            f"{_PREFIX}tensor_parallel_size; set vLLM's": "tensor_parallel_size" in ours,
        }
    )
    options = {"dtype": "float16" if theirs.dtype == "fp16" else "bfloat16"} | vars(ours)
    Settings(options, {}).check_fp8(False, "OpenRLHF's cannot be; choose another dtype")
    return options, rest


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _start_ray(init: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """OpenRLHF's modules import vLLM in every worker."""
    hook = {"worker_process_setup_hook": f"{stand_in.__name__}.install"}
    return init(*arguments, **options | {"runtime_env": (options.get("runtime_env") or {}) | hook})
