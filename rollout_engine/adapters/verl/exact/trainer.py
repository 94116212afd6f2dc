"""The steps of verl's trainer that exact mode changes. Each is given verl's own as `stock`."""

import warnings
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from rollout_engine.adapters.verl.exact.config import configure
from rollout_engine.adapters.verl.exact.engine import DIFFERENCE
from rollout_engine.adapters.verl.exact.siblings import dealt_to_ranks, groups_of

_Step = Callable[..., Any]
_Metrics = dict[str, Any]


def extend_trainer() -> None:
    """Changes the base class, since the trainer exists by the time that verl imports us."""
    PPOTrainer.rollouts_have_differed = False
    for ours in (_init_dataloader, _balance_batch, _compute_old_log_prob, _update_actor):
        setattr(PPOTrainer, ours.__name__, partialmethod(ours, getattr(PPOTrainer, ours.__name__)))


def _init_dataloader(trainer: Any, stock: _Step) -> None:
    """The first step after that import."""
    configure(trainer.config)
    stock(trainer)


def _balance_batch(trainer: Any, stock: _Step, batch: Any, metrics: _Metrics) -> Any:
    arrival = {key: place for place, key in enumerate(batch.keys)}
    batch = stock(trainer, batch, metrics)  # for its padding; its order is undone
    places = [arrival.get(key, len(arrival)) for key in batch.keys]
    batch.reorder(sorted(range(len(places)), key=places.__getitem__))
    keys, tags = batch.keys, batch.tags

    def tokens(group: list[int]) -> int:
        real = [tags[row] for row in group if not tags[row].get("is_padding")]
        prompt: int = max((tag["prompt_len"] for tag in real), default=0)
        return prompt + sum(int(tag["response_len"]) for tag in real)

    groups = groups_of([key.rsplit("_", 2)[0] for key in keys])  # a key is uid_session_output
    shares = dealt_to_ranks(groups, tokens, trainer.actor_rollout_wg.world_size)
    metrics.update(log_seqlen_unbalance([tag["seq_len"] for tag in tags], shares, "global_seqlen"))
    batch.reorder([row for share in shares for row in share])
    return batch


def _compute_old_log_prob(trainer: Any, stock: _Step, batch: Any, metrics: _Metrics) -> Any:
    """verl's `bypass_mode` would also do this for stale rollouts, and drop their correction."""
    if not _rollouts_are_exact(trainer, batch):
        return stock(trainer, batch, metrics)
    where = {"keys": batch.keys, "partition_id": batch.partition_id}
    sampled = tq.kv_batch_get(**where, select_fields=["rollout_log_probs"])
    return tq.kv_batch_put(
        **where, fields=sampled.rename_key_("rollout_log_probs", "old_log_probs")
    )


def _update_actor(trainer: Any, stock: _Step, batch: Any, metrics: _Metrics) -> Any:
    batch = stock(trainer, batch, metrics)
    metrics.setdefault("actor/entropy", metrics["actor/entropy_loss"])
    if (difference := metrics[f"actor/{DIFFERENCE}"]) and _rollouts_are_exact(trainer, batch):
        trainer.rollouts_have_differed = True
        warnings.warn(
            f"exact mode's log-probabilities differ from the rollouts' by up to {difference:.3g}, "
            "so verl will compute the old ones from now on. An agent loop may have changed the "
            "tokens or the temperature, or the rollouts come from another kind of device",
            stacklevel=1,
        )
    return batch


def _rollouts_are_exact(trainer: Any, batch: Any) -> bool:
    """Whether the actor still has the weights that sampled every token of the batch."""
    versions = {tag.get("min_global_steps") for tag in batch.tags}
    is_current = versions == {trainer.global_steps - 1} and trainer.local_trigger_step == 0
    return is_current and not trainer.rollouts_have_differed
