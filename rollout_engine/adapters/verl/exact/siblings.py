"""Orders and splits a batch's rows so that siblings stay together, and can share their prompt."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

Rows = list[int]
Tokens = Callable[[Rows], int]  # how many a pass over these rows computes


def groups_of(uids: Sequence[str]) -> list[Rows]:
    groups: defaultdict[str, Rows] = defaultdict(list)
    for row, uid in enumerate(uids):
        groups[uid].append(row)
    return list(groups.values())


def dealt_to_ranks(groups: list[Rows], tokens: Tokens, ranks: int) -> list[Rows]:
    """Equally many rows for each rank. A group is split only if no rank has room for it."""
    size = sum(map(len, groups)) // ranks
    shares: list[list[Rows]] = [[] for _ in range(ranks)]
    room, loads = [size] * ranks, [0] * ranks
    for group in sorted(groups, key=tokens, reverse=True):
        while group:
            rank = min(range(ranks), key=lambda r: (-min(room[r], len(group)), loads[r]))
            part, group = group[: room[rank]], group[room[rank] :]
            shares[rank].append(part)
            room[rank] -= len(part)
            loads[rank] += tokens(part)
    # Minibatches are slices of a share, so its order must not follow the lengths.
    return [list(chain.from_iterable(sorted(share))) for share in shares]


class GroupShuffler:
    """A DataLoader's sampler, with another order of the groups in each epoch."""

    def __init__(self, groups: list[Rows], seed: int) -> None:
        self._groups, self._random = groups, random.Random(seed)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._random.sample(self._groups, len(self._groups)))


def packed(groups: list[Rows], tokens: Tokens, budget: int) -> list[Rows]:
    """Micro-batches, by first fit in decreasing order. Every row must fit the budget alone."""

    def parts(rows: Rows) -> list[tuple[int, Rows]]:
        size, half = tokens(rows), len(rows) // 2
        return [(size, rows)] if size <= budget else parts(rows[:half]) + parts(rows[half:])

    batches: list[Rows] = []
    room: list[int] = []
    for size, rows in sorted(chain.from_iterable(map(parts, groups)), reverse=True):
        place = next((i for i, left in enumerate(room) if size <= left), len(room))
        if place == len(room):
            batches.append([])
            room.append(budget)
        batches[place] += rows
        room[place] -= size
    return batches


def split_into(count: int, batches: list[Rows], uids: Sequence[str]) -> list[Rows]:
    """Cuts between groups while it can, and near the middle."""
    batches = list(batches)
    while len(batches) < count:
        _, _, place, cut = min(
            (uids[rows[cut - 1]] == uids[rows[cut]], -min(cut, len(rows) - cut), place, cut)
            for place, rows in enumerate(batches)
            for cut in range(1, len(rows))
        )
        batches[place : place + 1] = batches[place][:cut], batches[place][cut:]
    return batches
