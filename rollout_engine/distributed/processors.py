"""Kinds of processor differ in their last bits, so one engine must not mix them."""

from collections.abc import Iterable

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.errors import ArgumentError
from rollout_engine.worker.executor import DeviceInfo


def kind_of_processor(config: EngineConfig, device_info: DeviceInfo) -> str | None:
    """In the process that runs the kernels. None where they do not promise equal bits."""
    if device_info.backend == "cpu":
        from rollout_engine.kernels.cpu.kernels import instruction_set

        return instruction_set()
    if device_info.device.type == "cuda" and config.batch_invariant:
        capability = torch.cuda.get_device_capability(device_info.device)
        return "compute capability {}.{}".format(*capability)
    return None


def refuse_mixed(who: str, kinds: Iterable[str | None], on_gpus: bool, gpu_remedy: str) -> None:
    if len(found := sorted(set(filter(None, kinds)))) > 1:
        remedy = (
            f"{gpu_remedy}, or accept that with batch_invariant=False"
            if on_gpus
            else "set ROLLOUT_ENGINE_ISA on every node to one that all of them have"
        )
        raise ArgumentError(
            f"the {who} landed on different kinds of processor ({', '.join(found)}), "
            f"so the same seed would not give the same rollouts; {remedy}"
        )
