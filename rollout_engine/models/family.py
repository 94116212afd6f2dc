"""What a model family provides: how to read its config, and how to build a layer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rollout_engine.cache.kinds import CacheKind
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


class DecoderLayer(Protocol):
    cache_kind: CacheKind | None  # None if it keeps no pages
    may_drop_rows: bool
    """Whether it reads no earlier tensor but the residual once it has attended. If so, attention
    may move some rows to the front of the residual and of its own result, and drop the others."""

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        """Adds the last layer's `change` to `residual` in place, and returns its own change.

        The addition is left to the next norm, which does both in one kernel.
        """


SIGMOID_ROUTING = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}
"""What the families with DeepSeek-V3's router assume."""

MakeLayer = Callable[[ModelSpec, SumTrees, Parameters, int], DecoderLayer]


class ModelFamily(NamedTuple):
    read_spec: Callable[[Any], ModelSpec]
    """Takes a transformers config, and refuses the settings that the family does not handle."""
    make_layer: MakeLayer
    since: str = "4.53"
    """The first supported version of transformers that has it."""
    assumes: Mapping[str, tuple[object, ...]] = {}
    """Fields that transformers' model never reads, with the values that describe what it does."""
    ignores: tuple[str, ...] = ()
    """Fields that change nothing where `read_spec` leaves them unread."""
