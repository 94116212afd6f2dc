"""The native extension's forms of the kernels' settings."""

import torch

from rollout_engine import _native
from rollout_engine.kernels.formats import Epilogue, dtype_name
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.sum_tree import SumTree, top_depth


def native_type(dtype: torch.dtype) -> _native.ElementType:
    element_type: _native.ElementType = getattr(_native.ElementType, dtype_name(dtype))
    return element_type


def native_epilogue(epilogue: Epilogue) -> _native.Epilogue:
    native: _native.Epilogue = getattr(_native.Epilogue, epilogue.name)
    return native


def native_tree(tree: SumTree) -> _native.SumTree:
    edges, depth = tree.edges, top_depth(tree.fanouts, tree.ranks)
    return _native.SumTree([edge - edges[0] for edge in edges], tree.fanouts[depth:])


def native_shape(shape: CacheShape) -> _native.HeadShape:
    return _native.HeadShape(
        shape.heads, shape.kv_heads, shape.head_dim, shape.unrotated, shape.scale, shape.latent
    )
