"""For `model.external_lib`: verl trains in exact mode. Each of its processes imports this."""

from verl.workers.engine_workers import ActorRolloutRefWorker

from rollout_engine.adapters.verl.exact.trainer import extend_trainer
from rollout_engine.adapters.verl.exact.worker import ExactWorker

extend_trainer()
ActorRolloutRefWorker.actor_worker_cls = ActorRolloutRefWorker.ref_worker_cls = ExactWorker
