"""This process's place among the processes of a run, as the running engine sees it.

An engine that the user has not imported cannot be running, so none is imported here.
"""

import json
import os
import sys

__all__ = ["process_and_count", "rank_and_world_size"]


def rank_and_world_size() -> tuple[int, int]:
    """Which share of the data this process takes, and of how many. (0, 1) outside a distributed run."""
    keras = sys.modules.get("keras")
    distribution = None if keras is None else keras.distribution.distribution()
    if distribution is not None and getattr(distribution, "num_processes", 1) > 1:
        # Processes that hold parts of one model replica must be fed the same rows.
        return int(distribution.data_shard_id), int(distribution.num_data_shards)
    return process_and_count()


def process_and_count() -> tuple[int, int]:
    """The number of this process, and how many there are. Process 0 is the one that writes files."""
    for engine in (_torch, _jax, _tensorflow, _torchrun):
        if (place := engine()) is not None:
            return place
    return 0, 1


def _torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _jax() -> tuple[int, int] | None:
    jax = sys.modules.get("jax")
    if jax is None:
        return None
    # Asking for the count starts JAX's backends, after which `jax.distributed.initialize` fails.
    # A TPU pod has several processes without that call.
    started = getattr(jax.distributed, "is_initialized", lambda: True)()
    if (started or "TPU_WORKER_ID" in os.environ) and jax.process_count() > 1:
        return jax.process_index(), jax.process_count()
    return None


def _tensorflow() -> tuple[int, int] | None:
    tf = sys.modules.get("tensorflow")
    if tf is None:
        return None
    resolver = tf.distribute.get_strategy().cluster_resolver
    if resolver is not None:
        cluster, kind, index = resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id
    else:
        # Outside a strategy's scope, the variable from which it was made is all there is to go by.
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        task = config.get("task", {})
        cluster, kind, index = config.get("cluster", {}), task.get("type"), task.get("index", 0)
    if kind not in ("chief", "worker") or not cluster:
        return None
    chiefs = len(cluster.get("chief", ()))
    return int(index) + (chiefs if kind == "worker" else 0), chiefs + len(cluster.get("worker", ()))


def _torchrun() -> tuple[int, int] | None:
    """What the launcher set, for a loader that is made before the process group."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None
