"""Adds the ranks' partial sums in the order of their tree. NCCL only moves them."""

import math
from functools import partial

import torch

from rollout_engine.kernels.cuda.partial_sums import add_up, add_up_to
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.sum_tree import PartialSums, Sums, top_depth

# NVLink moves about this much in the time that one more launch or collective takes to start.
SMALL_BYTES = 1 << 20


def all_reduce(target: Target, x: PartialSums, peers: Peers) -> Sums:
    """A small step makes one all-gather, and the next norm adds all the nodes. In a large step,
    each rank adds them for its own share of the elements, and then the ranks gather the sums."""
    ranks = peers.ranks
    if x.nodes.nbytes * (ranks - 1) > SMALL_BYTES:
        x = add_up_to(target, x, top_depth(x.fanouts, ranks))
    count, rows, size = x.nodes.shape
    # An all-gather receives (ranks - 1) * count results, and two phases receive this many fewer.
    saved = (ranks - 1) * (count - (count + 1) / ranks) * x.nodes[0].nbytes
    if saved <= SMALL_BYTES or size % ranks:
        nodes = target.empty((math.prod(x.fanouts), rows, size), x.nodes.dtype)
        target.submit(partial(peers.all_gather, nodes, x.nodes))
        return PartialSums(nodes, x.fanouts)

    sent = by_rank = x.nodes.view(count, ranks, -1).transpose(0, 1)
    if count > 1:
        sent = target.empty(tuple(by_rank.shape), by_rank.dtype)
        target.submit(partial(sent.copy_, by_rank))
    received = target.empty((ranks * count, rows, size // ranks), sent.dtype)
    target.submit(partial(peers.all_to_all, received, sent))
    total = target.empty((rows, size), torch.float32)
    share = add_up(target, PartialSums(received, x.fanouts))
    target.submit(partial(peers.all_gather, total, share))
    return total
