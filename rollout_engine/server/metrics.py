"""Prometheus metrics, under vLLM's names where they mean the same."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout_engine.engine.replica_pool import ReplicaPool
from rollout_engine.outputs import Rollout, StreamEvent
from rollout_engine.server.control import EngineControl

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
_TOKENS = tuple(4**power for power in range(10))
_LABELS = ["model_name"]

# Fields of `Stats`, each with its metric and its description.
_TOTALS = {
    "generated_tokens": ("vllm:generation_tokens", "Tokens generated."),
    "preemptions": ("vllm:num_preemptions", "Sequences preempted."),
    "cached_tokens": ("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
    "verifications": ("vllm:spec_decode_num_drafts", "Drafts verified."),
    "drafted_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted."),
    "prefill_tokens": ("rollout_engine:prefill_tokens", "Tokens computed in prefills."),
    "forward_steps": ("rollout_engine:forward_steps", "Steps taken."),
    "weight_updates": ("rollout_engine:weight_updates", "Weight updates."),
}


class Metrics(Collector):
    """The engine's counters are read when they are scraped, so a step pays nothing for them."""

    def __init__(self, control: EngineControl, model_name: str) -> None:
        self._control, self._model_name = control, model_name
        self.held_rollouts = 0
        """Those that wait for `admitted`, and that the engine has not seen yet."""
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, description: str, buckets: Iterable[float]) -> Histogram:
            family = Histogram(name, description, _LABELS, registry=registry, buckets=[*buckets])
            return family.labels(model_name)

        self._latency = histogram("vllm:e2e_request_latency_seconds", "Of requests.", _SECONDS)
        self._first = histogram("vllm:time_to_first_token_seconds", "Of streams.", _SECONDS)
        self._lengths = histogram("vllm:request_generation_tokens", "Of rollouts.", _TOKENS)
        self._prompt_tokens = Counter(
            "vllm:prompt_tokens", "Tokens of the prompts.", _LABELS, registry=registry
        ).labels(model_name)
        self._finished = Counter(
            "vllm:request_success",
            "Rollouts that have ended.",
            [*_LABELS, "finished_reason"],
            registry=registry,
        )
        self._dropped = Counter(
            "rollout_engine:requests_dropped",
            "Requests that found the queue full, or whose client left.",
            [*_LABELS, "reason"],
            registry=registry,
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_prompts(self, tokens: int) -> None:
        self._prompt_tokens.inc(tokens)

    def record_first_token(self, arrival: float) -> None:
        self._first.observe(time.monotonic() - arrival)

    def record_rollout(self, rollout: Rollout) -> None:
        self._lengths.observe(len(rollout.token_ids))
        self._finished.labels(self._model_name, finish_reason(rollout)).inc()

    def record_answer(self, arrival: float) -> None:
        self._latency.observe(time.monotonic() - arrival)

    def record_drop(self, reason: str) -> None:
        self._dropped.labels(self._model_name, reason).inc()

    def collect(self) -> Iterator[Metric]:
        engine = self._control.engine.engine
        stats = engine.stats()
        for field, (name, description) in _TOTALS.items():
            total = CounterMetricFamily(name, description, labels=_LABELS)
            total.add_metric([self._model_name], getattr(stats, field))
            yield total
        waiting = stats.waiting_sequences + self.held_rollouts
        replicas = max(engine.replicas, 1) if isinstance(engine, ReplicaPool) else 1
        usage = stats.kv_tokens_in_use / (replicas * engine._inputs.capacity.limits.pool_tokens)
        for name, description, value in (
            ("vllm:num_requests_running", "Sequences in the batch.", stats.running_sequences),
            ("vllm:num_requests_waiting", "Sequences that wait to run.", waiting),
            ("vllm:kv_cache_usage_perc", "The share of the KV cache in use, up to 1.", usage),
            ("rollout_engine:weight_version", "The version of the weights.", engine.version),
            ("rollout_engine:paused", "1 while paused.", self._control.paused),
            ("rollout_engine:asleep", "1 while asleep.", engine.asleep),
        ):
            gauge = GaugeMetricFamily(name, description, labels=_LABELS)
            gauge.add_metric([self._model_name], value)
            yield gauge


def finish_reason(rollout: Rollout | StreamEvent) -> str | None:
    """As vLLM spells it."""
    return "abort" if rollout.finish_reason == "aborted" else rollout.finish_reason
