"""verl's configuration, managers, router and agent loops on our servers, in this process."""

import asyncio
import os
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import numpy as np
from isolation import require_isolation

require_isolation()
with patch.dict(os.environ, VERL_PLATFORM="cpu"):
    import verl  # noqa: F401

from hydra import compose, initialize_config_module  # noqa: E402
from local_actors import Handle, get, local_actors  # noqa: E402
from verl.experimental.agent_loop import AgentLoopManager  # noqa: E402
from verl.trainer.ppo.v1 import agent_loop_tq  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.utils.import_utils import load_class_from_fqn  # noqa: E402
from verl.workers.rollout import llm_server  # noqa: E402

from rollout_engine.adapters import buckets  # noqa: E402

OPTION = "+rollout.engine_kwargs.rollout_engine."
VLLM = "+rollout.engine_kwargs.vllm."
DEFAULTS = f"""
    rollout.name=rollout_engine rollout.tensor_model_parallel_size=1 rollout.n=4
    rollout.dtype=float32 rollout.agent.num_workers=2 rollout.val_kwargs.n=4
    rollout.prompt_length=32 rollout.response_length=12 {OPTION}threads=1
    +model.override_config.attn_implementation=eager
"""
PROMPTS = ["one", "two", "one", "three"]


class Run:
    def __init__(self, config, cluster, replicas, client):
        self.config, self.cluster, self.outputs = config, cluster, {}
        # verl's legacy trainer reads this before it makes the replicas.
        named = config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
        group = SimpleNamespace(world_size=replicas, workers=[Handle(cluster, None, {})] * replicas)
        manager = llm_server.LLMServerManager.create(config=config, worker_group=group)
        self.servers, self.client = manager.server_handles, manager.get_client(client)
        self.addresses = manager.get_addresses()
        self.engine = self.servers[0].instance._server.engine
        own = agent_loop_tq.AgentLoopManagerTQ if config.trainer.use_v1 else AgentLoopManager
        manager_class = load_class_from_fqn(named) if named else own
        self.manager = manager_class.create(config=config, llm_client=self.client)

    def submit(self, step, prompts=PROMPTS, validate=False):
        async def keep(output, validate, uid, session_id, **_):
            self.outputs[uid, session_id] = output

        self.outputs.clear()
        for worker in self.manager.agent_loop_workers:
            worker.instance._agent_loop_postprocess = keep
        batch = tensordict_utils.get_tensordict(columns(prompts))
        tensordict_utils.assign_non_tensor_data(batch, "global_steps", step)
        if validate:
            tensordict_utils.assign_non_tensor_data(batch, "validate", True)
        self.manager.generate_sequences(batch)

    def results(self):
        while any(worker.instance.background_tasks for worker in self.manager.agent_loop_workers):
            time.sleep(0.01)
        assert self.outputs
        return [output for _, output in sorted(self.outputs.items())]

    def step(self, *arguments, **keywords):
        self.submit(*arguments, **keywords)
        return self.results()

    def call(self, method, *arguments):
        return get([getattr(server, method).remote(*arguments) for server in self.servers])

    def send_weights(self, model, step):
        self.send_tensors(list(model.named_parameters()), step)

    def send_tensors(self, tensors, step):
        for server in self.servers:
            deliver = lambda bucket: server.add_weights.remote(bucket, step)  # noqa: B023, E731
            asyncio.run(buckets.send(tensors, 1 << 20, deliver))

    def abort_after(self, tokens):
        """Aborts the running requests once they have so many tokens, and lets them come back."""
        while self.total("generated_tokens") < tokens:
            time.sleep(0.001)
        self.call("abort_all_requests")
        self.call("resume_generation")

    def total(self, name):
        stats = [self.cluster.call(server.instance._server.stats) for server in self.servers]
        return sum(counts[name] for counts in get(stats))


def columns(prompts):
    chats = np.empty(len(prompts), object)
    for row, prompt in enumerate(prompts):  # texts, or whole chats
        chats[row] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    uids = np.array([str(i) for i in range(len(prompts))], object)
    return {"raw_prompt": chats, "uid": uids, "index": np.zeros(len(prompts), object)}


def configured(folder, overrides="", v1=True):
    """Keys are under `actor_rollout_ref`, unless they start with a slash."""

    def in_full(override):
        key = override.lstrip("+")
        return f"++{key[1:]}" if key.startswith("/") else f"++actor_rollout_ref.{key}"

    listed = [*DEFAULTS.split(), f"model.path={folder}", *overrides.split()]
    with initialize_config_module("verl.trainer.config", version_base=None):
        trainer = [f"trainer.use_v1={v1}", f"transfer_queue.enable={v1}"]
        return compose("ppo_trainer", [*trainer, *map(in_full, listed)])


@contextmanager
def started(folder, overrides="", replicas=1, arrival=0, client=None, v1=True):
    config = configured(folder, overrides, v1)
    queue = SimpleNamespace(init=lambda: None, async_kv_put=AsyncMock())
    with local_actors(arrival) as cluster, patch.object(agent_loop_tq, "tq", queue):
        yield Run(config, cluster, replicas, client)
