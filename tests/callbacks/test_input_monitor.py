import csv
import time
from types import SimpleNamespace

import keras
import numpy as np
import psutil
import pytest

import keras_bigdata as kbd
from keras_bigdata.callbacks import input_monitor
from keras_bigdata.training.call import Call


def make_model(shape=(4,)):
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def slowly(*batch):
    time.sleep(0.02)
    return batch


@pytest.mark.keras
@pytest.mark.fit
def test_a_later_logger_gets_the_figures_and_a_slow_transform_is_named_once(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.zeros((64, 4), np.float32))
    train = kbd.ArraySequence(tmp_path / "x.npy", np.zeros(64), batch_size=8, transform=slowly, workers=0)
    callbacks = [kbd.callbacks.InputMonitor(train), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    make_model().fit(train, epochs=2, callbacks=callbacks, verbose=0)
    with open(tmp_path / "log.csv") as stream:
        last = {
            name: float(value) for name, value in list(csv.DictReader(stream))[-1].items() if value != "NA"
        }
    # The sleeps alone fill this share of the time, whatever else the machine is doing.
    assert last["samples_per_s"] / 8 * 0.02 <= last["input_wait"] < 1
    assert last["samples_per_s"] > 0 and last["read_mb_per_s"] >= 0
    assert last["rss_mb"] == pytest.approx(psutil.Process().memory_info().rss / 1e6, rel=0.1)
    assert capsys.readouterr().out.count("because of the transform. Set workers=") == 1


def test_time_in_a_subclass_counts_as_the_transform(capsys):
    class Slow(kbd.ArraySequence):
        def __getitem__(self, index):
            return slowly(*super().__getitem__(index))

    train = Slow(np.zeros((32, 4), np.float32), np.zeros(32), batch_size=8)
    logs = make_model().fit(train, epochs=2, callbacks=[kbd.callbacks.InputMonitor(train)], verbose=0).history
    assert logs["input_wait"][1] >= logs["samples_per_s"][1] / 8 * 0.02
    assert "because of the transform" in capsys.readouterr().out


def test_it_watches_an_image_flow():
    images = np.zeros((16, 4, 4, 3), np.float32)
    flow = kbd.image.ImageDataGenerator().flow(images, np.zeros(16), batch_size=8)
    history = make_model((4, 4, 3)).fit(flow, callbacks=[kbd.callbacks.InputMonitor(flow)], verbose=0).history
    assert history["samples_per_s"][0] > 0 and 0 < history["input_wait"][0] <= 1


def test_it_must_be_given_what_fit_trains_on():
    train, val = kbd.ArraySequence(np.zeros((8, 4)), np.zeros(8)).split([0.5, 0.5])
    with pytest.raises(ValueError, match="same object"):
        make_model().fit(train, callbacks=[kbd.callbacks.InputMonitor(val)], verbose=0)
    with pytest.raises(TypeError, match="not a ndarray"):
        kbd.callbacks.InputMonitor(np.zeros(3))


@pytest.fixture
def epoch(monkeypatch):
    """Plays an epoch on a made-up clock. A step is (seconds waited, time sent, time finished)."""

    def play(steps, work=None, **options):
        clock, call = SimpleNamespace(now=0.0), Call(kbd.Loader(np.zeros(4), **options), "fit")
        monkeypatch.setattr(input_monitor, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        monkeypatch.setattr(input_monitor.keras_link, "running_call", lambda: call)
        monitor, stats, logs = input_monitor.InputMonitor(call.source), call.cursor.pipeline.stats, {}
        monitor.on_train_begin()
        monitor.on_epoch_begin(0)
        for step, (wait, clock.now, finished) in enumerate(steps):
            stats.wait_s += wait
            stats.samples += 10
            stats.bytes_read += 2_000_000
            call.after_step[0]()
            clock.now = finished
            monitor.on_train_batch_end(step)
        vars(stats).update(work or {})
        monitor.on_test_begin()
        clock.now += 100
        monitor.on_epoch_end(0, logs)
        return logs

    return play


def test_compiling_and_validation_are_not_training_time(epoch):
    logs = epoch([(1, 54, 54), (1, 58, 58), (1, 62, 62)])
    assert (logs["samples_per_s"], logs["read_mb_per_s"], logs["input_wait"]) == (2.5, 0.5, 0.25)


def test_waiting_while_the_device_still_works_does_not_count(epoch, capsys):
    steps = [(0, 0, 10), *[(9, 9 * step, 10 * step + 10) for step in range(1, 5)]]
    assert epoch(steps)["input_wait"] == 0
    assert capsys.readouterr().out == ""
    assert epoch([(15, 15 * step, 15 * step + 10) for step in range(1, 201)])["input_wait"] == pytest.approx(
        1 / 3, abs=0.01
    )


@pytest.mark.parametrize(
    ("work", "options", "advice"),
    [
        ({"read_s": 2, "decode_s": 1}, {}, "reading. Raise memory="),
        ({"read_s": 1, "decode_s": 2}, {}, "decoding. Raise memory="),
        ({"decode_s": 1e-4}, {}, "very short steps. Raise batch_size="),
        ({"transform_s": 2}, {"workers": 4}, "the transform. Set use_multiprocessing=True"),
        ({"transform_s": 2}, {"workers": 4, "use_multiprocessing": True}, "the transform. Set workers=8"),
    ],
)
def test_the_advice_follows_the_cause(epoch, capsys, work, options, advice):
    epoch([(1, 4, 4)], work, **options)
    assert f"25% of the time, mostly because of {advice}" in capsys.readouterr().out


def test_a_sequence_that_fit_never_reads_gets_a_warning():
    x, y = np.zeros((8, 4)), np.zeros(8)
    loader, model = kbd.Loader(x, y, batch_size=2), make_model()
    options = {"callbacks": [kbd.callbacks.InputMonitor(loader)], "shuffle": False, "verbose": 0}
    with pytest.warns(UserWarning, match="taken no batch"):
        model.fit(x, y, batch_size=2, **options)
    batches = (batch for _ in range(2) for batch in loader)
    assert model.fit(batches, steps_per_epoch=6, **options).history["samples_per_s"][0] > 0
