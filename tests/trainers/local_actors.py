"""Ray's actors as objects of this process, whose calls arrive in an order that a seed shuffles."""

import asyncio
import inspect
import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import ray
from ray import cloudpickle

NODE = "1" * 56


class Reference:
    def __init__(self, future):
        self.future = future

    def __await__(self):
        return asyncio.wrap_future(self.future).__await__()


class Handle:
    def __init__(self, cluster, instance, options):
        self.cluster, self.instance, self.options = cluster, instance, options

    def __getattr__(self, name):
        if name == "__ray_call__":
            return SimpleNamespace(remote=lambda call: self.cluster.call(call, [self.instance]))
        method = getattr(self.instance, name)
        return SimpleNamespace(remote=lambda *a, **k: self.cluster.call(method, a, k))


class Cluster:
    def __init__(self, seed):
        self.loop, self.random = asyncio.new_event_loop(), random.Random(seed)

    def call(self, method, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if "sampling_params" in keywords:  # as it would travel between processes
            keywords["sampling_params"] = cloudpickle.loads(
                cloudpickle.dumps(keywords["sampling_params"])
            )
        delay = self.random.random() * 0.08 * (method.__name__ == "generate")

        async def run():
            await asyncio.sleep(delay)
            result = method(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        return Reference(asyncio.run_coroutine_threadsafe(run(), self.loop))


def get(references):
    if isinstance(references, list):
        return [get(reference) for reference in references]
    return references.future.result(120)


async def cancel_the_other_tasks():
    """Such as an HTTP server's, which would end with its actor's process."""
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@contextmanager
def local_actors(seed=0):
    cluster = Cluster(seed)

    def start(actor_class, args=(), kwargs=None, **options):
        instance = actor_class.__ray_actor_class__(*args, **kwargs or {})
        return Handle(cluster, instance, options)

    context = SimpleNamespace(
        get_job_id=lambda: "job",
        get_node_id=lambda: NODE,
        get_accelerator_ids=lambda: {"GPU": ["0"]},
    )
    thread = threading.Thread(target=cluster.loop.run_forever)
    thread.start()
    try:
        with (
            patch.object(ray.actor.ActorClass, "_remote", start),
            patch.multiple(
                ray,
                get=get,
                get_runtime_context=lambda: context,
                nodes=lambda: [{"NodeID": NODE, "Alive": True, "Resources": {"CPU": 1}}],
            ),
        ):
            yield cluster
    finally:
        get(cluster.call(cancel_the_other_tasks))
        cluster.loop.call_soon_threadsafe(cluster.loop.stop)
        thread.join()
