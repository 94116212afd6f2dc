"""Which cached prefixes stay when not all of them fit."""

import random
from collections import OrderedDict

import numpy as np
import pytest
from tiny import core_of, make_model, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.cache.kinds import FullAttention
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.cache.page_pool import PagePool
from rollout_engine.cache.prefix_index import PrefixIndex


class Cache:
    """A pool and its index with no model, in which each token fills a page."""

    def __init__(self, pages):
        self.index = PrefixIndex(page_size=1)
        self.pool = PagePool(pages, pages, self.index)

    def start(self, tokens):
        """Returns the sequence's pages, and how many of them were cached."""
        tokens = np.array(tokens, np.int32)
        shared, prefix = self.index.match(tokens, FullAttention())
        self.pool.retain(shared)
        pages = shared + self.pool.allocate(len(tokens) - len(shared))
        self.index.publish(prefix, tokens, np.array(pages))
        return pages, len(shared)

    def hits(self, sequences):
        total = 0
        for tokens in sequences:
            pages, cached = self.start(tokens)
            self.pool.release(pages)
            total += cached
        return total


def conversations(numbers, length=10):
    return [[100 * number + i for i in range(length)] for number in numbers]


def test_conversations_that_take_turns_reuse_the_share_that_fits():
    model = make_model(max_position_embeddings=512)
    count, fitting = 40, 24 * 304
    engine = RolloutEngine.from_model(model, prefix_cache_tokens=fitting, max_running=2)
    uncached = RolloutEngine.from_model(model, prefix_cache_tokens=0)
    prompts, reused = [random_ids(300, seed) for seed in range(count)], []
    for turn in range(4):
        options = {"max_new_tokens": 2, "ignore_eos": True, "seed": turn}
        before = engine.stats().cached_tokens
        groups = engine.generate_groups(prompts, **options)
        reused.append(engine.stats().cached_tokens - before)
        core_of(engine).scheduler.audit()
        last = uncached.generate_group(prompts[-1], **options)[0]
        assert (last.token_ids, last.logprobs) == (groups[-1][0].token_ids, groups[-1][0].logprobs)
        prompts = [g.prompt_ids + g[0].token_ids + random_ids(PAGE_SIZE, turn) for g in groups]
    assert min(reused[1:]) >= 0.85 * fitting


@pytest.mark.parametrize(("count", "fitting"), [(2000, 1100), (200, 40)])
def test_a_long_scan_hits_about_the_whole_cache_at_every_turn(count, fitting):
    cache = Cache(fitting * 19)
    hits = [cache.hits(conversations(range(count), 19 + turn)) for turn in range(4)]
    assert min(hits[1:]) >= 0.9 * fitting * 19


def test_hits_within_a_group_do_not_pass_for_a_quick_next_turn():
    cache, prompts = Cache(1000), conversations(range(180))
    groups = [prompt for prompt in prompts for _ in range(4)]
    within_groups = 3 * 1800
    hits = [cache.hits(groups) - within_groups for _ in range(4)]
    assert min(hits[1:]) >= 950


def test_a_system_prompt_outlasts_a_scan():
    cache, system = Cache(200), [-1, -2, -3, -4, -5]
    cache.hits([system])
    for _ in range(3):
        for tokens in conversations(range(40)):
            assert cache.hits([system + tokens]) >= len(system)


def test_new_conversations_that_fit_lose_nothing_to_dead_ones():
    cache = Cache(200)
    for _ in range(4):
        cache.hits(conversations(range(40)))
    for first in (100, 200, 300):
        working_set = conversations(range(first, first + 19))
        assert [cache.hits(working_set) for _ in range(2)] == [0, 190]


def test_conversations_that_come_back_replace_dead_ones_too():
    cache, returning = Cache(200), conversations(range(15))
    cache.hits(returning + conversations(range(100, 130)))
    assert [cache.hits(returning) for _ in range(3)][-1] == 150


def test_a_returning_prompt_that_is_always_held_does_not_keep_others_on_probation():
    cache, system = Cache(200), [-1, -2]
    cache.hits([system, *conversations(range(30))])
    cache.start(system)
    cache.hits(system + tokens for tokens in conversations(range(100, 130)))
    working_set = [system + tokens for tokens in conversations(range(200, 215))]
    assert [cache.hits(working_set) for _ in range(2)] == [15 * 2, 15 * 12]


@pytest.mark.parametrize("seed", range(3))
def test_prefixes_are_evicted_from_their_tails(seed):
    draw, cache, running, seen = random.Random(seed), Cache(60), [], set()
    for _ in range(600):
        tokens = tuple(draw.choices(range(3), k=draw.randint(1, 6)))
        seen.add(tokens)
        running.append(cache.start(tokens)[0])
        while len(running) > draw.randrange(5):
            cache.pool.release(running.pop(draw.randrange(len(running))))
        cache.pool.audit(page for pages in running for page in pages)
        if draw.random() < 0.1:  # every cached page can still be reached from its prefix's start
            found = {
                p
                for old in seen
                for p in cache.index.match(np.array(old, np.int32), FullAttention())[0]
            }
            assert found == {page for page in range(60) if page in cache.index}


def test_the_work_for_a_page_does_not_grow_with_the_cache(monkeypatch):
    from rollout_engine.cache import eviction

    class Counted(OrderedDict):
        visits = 0

        def __iter__(self):
            for key in super().__iter__():
                Counted.visits += 1
                yield key

        def values(self):
            return (self[key] for key in self)

    monkeypatch.setattr(eviction, "OrderedDict", Counted)
    for count in (40, 400):
        Counted.visits = 0
        Cache(5 * count).hits(3 * conversations(range(count)))
        assert 0 < Counted.visits <= 2 * (3 * count * 10)
