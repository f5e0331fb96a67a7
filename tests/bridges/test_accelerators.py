"""The order of our calls to an accelerator, on a stand-in for `torch.cuda`. No real device is used."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import torch

import keras_bigdata as kbd
from keras_bigdata.bridges import handover, torch_tensors
from tests.bridges.helpers import listed, numbered
from tests.training.recording import Recording, looped


class Cuda(threading.local):
    """As in CUDA, each thread has a current device and stream of its own."""

    index, current = 0, "computing"

    def __init__(self, events):
        self.events = events

    def note(self, event):
        self.events.append((event, self.index, self.current, threading.current_thread()))

    def is_available(self):
        return True

    is_initialized = is_available

    def current_device(self):
        return self.index

    def set_device(self, device):
        self.index = getattr(device, "index", device)

    def current_stream(self, device):
        return self.current

    def Stream(self, device):
        return SimpleNamespace(synchronize=lambda: self.note("wait"))

    @contextmanager
    def stream(self, stream):
        self.current = "copying"
        yield
        self.current = "computing"


@pytest.fixture
def cuda(monkeypatch):
    cuda, to = Cuda([]), torch.Tensor.to

    def copy(tensor, *given, **options):
        if not options.get("non_blocking"):
            return to(tensor, *given, **options)
        cuda.note(f"copy to {given[0]}")
        return tensor.clone()

    monkeypatch.setattr(torch_tensors, "torch", SimpleNamespace(**{**vars(torch), "cuda": cuda}))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: cuda.note("pin") or tensor.clone())
    monkeypatch.setattr(torch.Tensor, "to", copy)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: cuda.note(f"used by {stream}"))
    return cuda


def test_to_torch_pins_a_batch_ahead_on_another_thread_for_this_ranks_device(tmp_path, cuda):
    cuda.set_device(3)
    pinned, note = threading.Semaphore(0), cuda.events
    with numbered(tmp_path) as loader, numbered(tmp_path) as twin:
        expected, seen = listed(twin), []
        pin = torch.Tensor.pin_memory
        torch.Tensor.pin_memory = lambda tensor: (pin(tensor), pinned.release())[0]
        for step, batch in enumerate(loader.to_torch(pin_memory=True), 1):
            seen += listed([batch])
            assert loader.position.samples == min(4 * step, 23)
            if step == 1:
                # x and y of this batch and of the next.
                assert all(pinned.acquire(timeout=30) for _ in range(4))
    assert seen == expected and len(note) == 12
    assert all(index == 3 and thread is not threading.current_thread() for _, index, _, thread in note)


def test_with_pinning_an_error_comes_when_its_batch_is_due(tmp_path, cuda):
    def fail(x, y):
        if y[0] == 8:
            raise KeyError("mine")
        return x, y

    seen = []
    with numbered(tmp_path, shuffle=False, transform=fail) as loader, pytest.raises(KeyError, match="mine"):
        for _, y in loader.to_torch(pin_memory=True):
            seen += y.tolist()
    assert seen == list(range(8)) and loader.position.samples == 8


def test_nothing_is_pinned_on_mps(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert torch_tensors.uploader(torch.device("mps")) is None
    with numbered(tmp_path) as loader, pytest.warns(UserWarning, match="no accelerator"):
        assert not loader.to_torch(pin_memory=True).pin_memory


def test_a_transform_runs_on_the_device_of_the_thread_that_loops(tmp_path, monkeypatch):
    cuda = Cuda([])
    for name in ("is_initialized", "current_device", "set_device"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    cuda.set_device(2)
    with numbered(tmp_path, workers=2, transform=lambda *batch: cuda.note("transform") or batch) as loader:
        list(loader)
    assert [index for _, index, _, _ in cuda.events] == [2] * 6


@pytest.mark.keras
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="Keras on torch")
def test_fit_pins_and_copies_on_another_thread_and_stream_and_waits_for_the_copy(cuda, monkeypatch):
    monkeypatch.setattr(handover, "_keras_device", lambda: torch.device("cuda:1"))
    ids = np.arange(12, dtype="float32")[:, None]
    arrays = ids.repeat(1 << 14, axis=1), ids % 3
    trained = Recording((1 << 14,)).fit(kbd.ArraySequence(*arrays, batch_size=4))
    assert trained == looped(kbd.Loader(*arrays, batch_size=4), 1)
    batch = [
        ("pin", 1, "copying"),
        ("copy to cuda:1", 1, "copying"),
        ("wait", 1, "computing"),
        ("used by computing", 1, "computing"),
    ]
    assert [event[:3] for event in cuda.events[-12:]] == batch * 3
    assert threading.current_thread() not in {event[3] for event in cuda.events}
