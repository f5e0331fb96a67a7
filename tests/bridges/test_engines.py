"""The live engines are in tests/training/test_distribution.py."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tensorflow  # noqa: F401

from keras_bigdata.bridges.engines import process_and_count, rank_and_world_size


def test_one_process_is_rank_0_of_1_and_asking_imports_no_engine():
    program = (
        "import sys; from keras_bigdata.bridges.engines import rank_and_world_size\n"
        "assert rank_and_world_size() == (0, 1)\n"
        "assert not {'keras', 'jax', 'tensorflow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torchruns_variables_serve_before_the_process_group_exists(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert rank_and_world_size() == (2, 3)


@pytest.mark.parametrize(
    ("kind", "index", "place"), [("chief", 0, (0, 3)), ("worker", 1, (2, 3)), ("evaluator", 0, (0, 1))]
)
def test_tf_config_counts_the_chief_first_and_only_those_who_train(monkeypatch, kind, index, place):
    cluster = {"chief": ["a"], "worker": ["b", "c"], "evaluator": ["d"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}}))
    assert rank_and_world_size() == place


def test_processes_that_hold_one_model_replica_share_a_shard_but_not_a_number(monkeypatch):
    import keras

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    split_model = SimpleNamespace(num_processes=4, data_shard_id=0, num_data_shards=2)
    monkeypatch.setattr(keras.distribution, "distribution", lambda: split_model)
    assert (rank_and_world_size(), process_and_count()) == ((0, 2), (1, 4))
