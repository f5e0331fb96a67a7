import json
import os
import subprocess
import sys
from collections import namedtuple
from itertools import islice

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import keras_bigdata as kbd
from keras_bigdata.bridges import torch_loader
from tests.bridges.helpers import jitter, listed, numbered


def test_each_loop_gives_the_loaders_next_epoch_as_tensors(tmp_path):
    with numbered(tmp_path, augment=jitter) as loader, numbered(tmp_path, augment=jitter) as twin:
        batches = loader.to_torch()
        assert isinstance(batches, DataLoader)
        assert len(batches) == 6
        assert [part.dtype for part in next(iter(batches))] == [torch.float32, torch.int64]
        epochs = [listed(batches) for _ in range(3)]
        assert epochs == [listed(twin) for _ in range(3)]
        assert epochs[0] != epochs[1]
        batches.set_epoch(1)
        assert listed(batches) == epochs[1]


def test_tensors_lie_on_the_batchs_own_memory(tmp_path):
    made = []
    with numbered(tmp_path, transform=lambda x, y: made.append(x) or (x, y)) as loader:
        pointers = {x.data_ptr() for x, _ in loader.to_torch()}
    assert len(pointers) == 6
    assert pointers <= {x.ctypes.data for x in made}


def test_structure_is_kept_and_awkward_arrays_are_converted_or_left():
    Pair = namedtuple("Pair", "left right")

    def awkward(x):
        inputs = {"pair": Pair(x[::-1], x.astype(">f4")), "list": [np.broadcast_to(x[:1], 4), np.float32(2)]}
        return inputs, (x.astype("U1"), x.astype(ml_dtypes.bfloat16))

    with kbd.Loader(np.arange(4.0), shuffle=False, transform=awkward) as loader:
        ((inputs, (text, half)),) = loader.to_torch()
    assert [part.tolist() for part in inputs["pair"]] == [[3, 2, 1, 0], [0, 1, 2, 3]]
    assert [part.tolist() for part in inputs["list"]] == [[0, 0, 0, 0], 2]
    assert (type(text), text.tolist()) == (np.ndarray, ["0", "1", "2", "3"])
    assert (half.dtype, half.tolist()) == (torch.bfloat16, [0, 1, 2, 3])


@pytest.mark.parametrize("consumed", [0, 2, 6])
def test_the_state_is_that_of_the_batches_consumed(tmp_path, consumed):
    options = {"augment": jitter, "workers": 3, "max_queue_size": 5}
    with numbered(tmp_path, **options) as twin:
        expected = listed(twin) + listed(twin)
    with numbered(tmp_path, **options) as first, numbered(tmp_path, **options) as second:
        before, after = first.to_torch(), second.to_torch()
        seen = listed(islice(before, consumed))
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        while len(seen) < 12:
            seen += listed(after)
    assert seen == expected


def test_pinning_warns_without_an_accelerator_and_covers_every_tensor_with_one(tmp_path, monkeypatch):
    with numbered(tmp_path, shuffle=False) as loader:
        monkeypatch.setattr(torch_loader, "_can_pin", lambda: False)
        with pytest.warns(UserWarning, match="no accelerator"):
            plain = list(loader.to_torch(pin_memory=True))
        monkeypatch.setattr(torch_loader, "_can_pin", lambda: True)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.neg)
        assert listed(loader.to_torch(pin_memory=True)) == listed((-x, -y) for x, y in plain)


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("method", "options"),
    [("fork", {}), ("fork", {"workers": 1, "use_multiprocessing": True}), ("spawn", {"workers": 2})],
)
def test_a_used_loader_works_inside_a_users_dataloader(tmp_path, method, options):
    with numbered(tmp_path, augment=jitter, **options) as loader, numbered(tmp_path, augment=jitter) as twin:
        expected = [listed(twin) for _ in range(3)]
        under_way = iter(loader)
        next(under_way)
        batches = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context=method)
        for epoch in [2] if method == "spawn" else [0, 2]:
            loader.set_epoch(epoch)
            assert listed(batches) == expected[epoch]


def test_it_needs_no_keras_backend():
    program = (
        "import sys, numpy, keras_bigdata as kbd\n"
        "assert sum(x.sum() for x, in kbd.Loader(numpy.arange(100)).shard().to_torch()) == 4950\n"
        "assert not {'keras', 'jax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "KERAS_BACKEND": "none"}, check=True)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_loop_that_is_left_early_ends_its_epoch_but_a_peek_does_not(tmp_path, monkeypatch, pinned):
    monkeypatch.setattr(torch_loader, "_can_pin", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    with numbered(tmp_path) as loader, numbered(tmp_path) as twin:
        for limit in (2, 3, 6, 5, 2):
            epoch = listed(twin)
            assert listed(islice(loader.to_torch(pin_memory=pinned), 1)) == epoch[:1]
            assert listed(islice(loader.to_torch(pin_memory=pinned), limit)) == epoch[:limit]


def test_a_peek_inside_a_loop_and_an_error_keep_the_epoch(tmp_path):
    calls = []

    def fails_once(x, y):
        calls.append(1)
        return (x, y) if len(calls) != 4 else 1 / 0

    with numbered(tmp_path, transform=fails_once, workers=0) as loader, numbered(tmp_path) as twin:
        batches, expected = loader.to_torch(), listed(twin)
        with pytest.raises(ZeroDivisionError):
            listed(batches)
        assert listed(batch for batch in batches if next(iter(batches))) == expected
