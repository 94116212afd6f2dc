"""Chooses the rows that a batch's targets need, with each shared token once."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.training.placeholders import Placeholders
from rollout_engine.training.prefix_tree import PrefixTree
from rollout_engine.training.routing import Routing
from rollout_engine.training.scorer import Rows
from rollout_engine.training.sequences import Sequences, lengths_of


@dataclass(frozen=True)
class Packed:
    rows: Rows
    tree: PrefixTree
    result_of: Tensor  # for each target of the batch, its place among `rows.targets`

    @classmethod
    def of(
        cls,
        sequences: Sequences,
        routes: Ints | None,
        placeholders: Placeholders | None,
        entropies: bool,
        router_loss: bool,
    ) -> "Packed":
        """`routes` has each token's replayed experts. The router's loss counts every token."""
        tokens = sequences.tokens.numpy()
        fed = np.ones(len(tokens), bool) if router_loss else sequences.leads_to_a_target().numpy()
        if not fed.any():
            return cls._empty(entropies, router_loss)
        keys = tokens[fed, None].astype(np.int32)
        if routes is not None:  # a token that went through other experts has other activations
            keys = np.hstack([keys, routes[fed].reshape(len(keys), -1)])
        if placeholders:
            keys = np.hstack([keys, placeholders.keys[fed]])
        tree = PrefixTree.of(keys, lengths_of(sequences.positions[fed]))
        row_of, chosen = np.zeros(len(tokens), np.int64), np.flatnonzero(fed)[tree.token_of]
        row_of[fed] = tree.row_of
        if placeholders := placeholders and placeholders.take(chosen):
            tree = replace(
                tree, mask=tree.mask._replace(rope_positions=placeholders.rope_positions)
            )

        targets = np.flatnonzero(sequences.is_target.numpy())
        pairs, result_of = np.unique(
            row_of[targets - 1] << 32 | tokens[targets], return_inverse=True
        )
        if not len(pairs):  # only the router's loss is wanted, but the head must join the graph
            pairs = np.zeros(1, np.int64)
        routing = Routing(
            None if routes is None else torch.from_numpy(routes[chosen]),
            torch.from_numpy(np.bincount(tree.row_of)) if router_loss else None,
        )
        arrays = tokens[chosen], pairs >> 32, pairs & 0xFFFFFFFF
        fed_tokens, scoring_rows, target_ids = map(torch.from_numpy, arrays)
        rows = Rows(fed_tokens, scoring_rows, target_ids, entropies, routing, placeholders)
        return cls(rows, tree, torch.from_numpy(result_of))

    @classmethod
    def _empty(cls, entropies: bool, router_loss: bool) -> "Packed":
        """One row that counts for nothing: a rank without targets must still join the others."""
        zero = torch.zeros(1, dtype=torch.long, device="cpu")
        rows = Rows(zero, zero, zero, entropies, Routing(None, zero if router_loss else None))
        return cls(rows, PrefixTree.of(np.zeros((1, 1), np.int32), [1]), zero[:0])
