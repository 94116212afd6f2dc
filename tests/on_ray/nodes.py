"""A Ray cluster of several nodes on this machine, each with a loopback address of its own."""

from contextlib import contextmanager

from isolation import require_isolation


@contextmanager
def several_nodes(count, **resources):
    require_isolation()
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        nodes = [
            cluster.add_node(
                node_ip_address=f"127.0.0.{1 + i}",
                include_dashboard=False,
                object_store_memory=256 << 20,
                **resources,
            )
            for i in range(count)
        ]
        ray.init(address=cluster.address)
        yield cluster, nodes
    finally:
        ray.shutdown()
        cluster.shutdown()
