"""The few names that OpenRLHF imports from vLLM.

If vLLM is installed, only OpenRLHF's own imports get them, so a reward function can still use it.
"""

import builtins
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_PATIENCE = timedelta(minutes=30)


class SamplingParams:
    """Takes any keyword. The actor refuses those that the engine lacks."""

    def __init__(self, **params: Any) -> None:
        defaults = {"max_tokens": 16, "logprobs": None, "skip_special_tokens": True}
        vars(self).update(defaults | params)


@dataclass
class StatelessProcessGroup:
    """OpenRLHF counts every tensor-parallel rank, but only an engine's first receives."""

    store: Any
    rank: int
    size: int

    @classmethod
    def create(
        cls, host: str, port: int, rank: int, world_size: int, absent_after: int = 0
    ) -> "StatelessProcessGroup":
        c10d: Any = import_module("torch.distributed")  # not in every worker that Ray starts
        store = c10d.TCPStore(host, port, None, rank == 0, _PATIENCE, wait_for_workers=False)
        for offset in range(1 + absent_after):
            store.set(f"rank {rank + offset}", "absent" if offset else "present")
        present = [r for r in range(world_size) if store.get(f"rank {r}") == b"present"]
        return cls(store, present.index(rank), len(present))


class PyNcclCommunicator:
    """On torch's NCCL, or on gloo without a GPU."""

    def __init__(self, group: StatelessProcessGroup, device: Any) -> None:
        import torch

        c10d: Any = torch.distributed
        if torch.cuda.is_available() and str(device) != "cpu":
            self._group = c10d.ProcessGroupNCCL(group.store, group.rank, group.size)
        else:
            self._group = c10d.ProcessGroupGloo(group.store, group.rank, group.size, _PATIENCE)

    def broadcast(self, tensor: Any, src: int, stream: Any = None) -> None:
        """On the current stream, which is the one that OpenRLHF names."""
        self._group.broadcast(tensor, src).wait()


def install() -> None:
    """Twice is harmless."""
    if getattr(sys.modules.get("vllm"), "SamplingParams", None) is SamplingParams:
        return
    if "vllm" not in sys.modules and find_spec("vllm") is None:
        sys.modules.update(_modules())
    elif getattr(builtins.__import__, "func", None) is not _import:
        builtins.__import__ = partial(_import, builtins.__import__, _modules())


def _import(
    original: Callable[..., ModuleType],
    ours: dict[str, ModuleType],
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Iterable[str] | None = (),
    level: int = 0,
) -> ModuleType:
    if name in ours and not level and (globals or {}).get("__name__", "").startswith("openrlhf."):
        return ours[name if fromlist else "vllm"]
    return original(name, globals, locals, fromlist, level)


def _modules() -> dict[str, ModuleType]:
    members: dict[str, dict[str, Any]] = {
        # Below 0.16, OpenRLHF changes a setting of NCCL for vLLM's sake.
        "vllm": {"__version__": "0.16.0", "SamplingParams": SamplingParams},
        "vllm.inputs": {"TokensPrompt": dict},
        "vllm.utils": {"random_uuid": lambda: uuid.uuid4().hex},
        "vllm.distributed": {},
        "vllm.distributed.utils": {"StatelessProcessGroup": StatelessProcessGroup},
        "vllm.distributed.device_communicators": {},
        "vllm.distributed.device_communicators.pynccl": {"PyNcclCommunicator": PyNcclCommunicator},
    }
    modules = {name: module_from_spec(ModuleSpec(name, None, is_package=True)) for name in members}
    for name, module in modules.items():
        vars(module).update(members[name])
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(modules[parent], own, module)
    return modules
