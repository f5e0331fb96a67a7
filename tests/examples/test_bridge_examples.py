import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    # On such small tensors torch's threads only spin, which is slow beside other tests.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def figure(output, label):
    return float(re.search(rf"{label} ([\d.]+)", output)[1])


def test_dict_shards_learn_in_a_plain_torch_loop(run):
    output = run("dict_shards.py")
    assert figure(output, "test loss") < figure(output, "before: val loss") / 10


def test_video_learns_in_torch_with_accumulation(run):
    assert figure(run("video_torch.py"), "test accuracy") > 0.9


def test_uneven_shards_learn_through_tf_data(run):
    output = run("uneven_shards_tf.py")
    assert "batches of (64, 99, 2)" in output
    assert figure(output, "training accuracy") > 0.9
