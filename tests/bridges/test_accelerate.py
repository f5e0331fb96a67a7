"""Accelerate in one process. tests/training/test_distribution.py has two."""

from itertools import islice

import pytest
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches

from keras_bigdata.loading.pipeline import pipeline_of
from tests.bridges.helpers import jitter, listed, numbered


@pytest.fixture
def prepare():
    return Accelerator(cpu=True).prepare


def test_prepared_loops_are_the_loaders_epochs_whether_finished_or_not(tmp_path, prepare):
    with numbered(tmp_path, augment=jitter) as loader, numbered(tmp_path, augment=jitter) as twin:
        prepared, epochs = prepare(loader.to_torch()), [listed(twin) for _ in range(5)]
        assert len(prepared) == 6
        for epoch, limit in zip(epochs, (None, 2, 3, None, 6), strict=True):
            assert listed(islice(prepared, 1)) == epoch[:1]
            assert listed(islice(prepared, limit)) == epoch[:limit]
        # Only batches that were read ahead are counted.
        assert pipeline_of(loader).stats.samples > 3 * 23
        prepared.set_epoch(1)
        assert listed(prepared) == epochs[1]


@pytest.mark.parametrize("consumed", [1, 5, 6])
def test_the_state_is_that_of_the_batches_served(tmp_path, prepare, consumed):
    with numbered(tmp_path) as first, numbered(tmp_path) as second, numbered(tmp_path) as twin:
        expected = [batch for _ in range(5) for batch in listed(twin)][18:]
        first.set_epoch(3)
        seen = listed(islice(prepare(first.to_torch()), consumed))
        second.load_state_dict(first.state_dict())
        resumed = prepare(second.to_torch())
        while len(seen) < 12:
            seen += listed(resumed)
    assert seen == expected


def test_skip_first_batches_resumes_too(tmp_path, prepare):
    with numbered(tmp_path) as loader, numbered(tmp_path) as twin:
        prepared, epochs = prepare(loader.to_torch()), [listed(twin) for _ in range(4)]
        prepared.set_epoch(2)
        assert listed(skip_first_batches(prepared, 4)) == epochs[2][4:]
        assert listed(prepared) == epochs[3]


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"steps_per_epoch": 5}])
@pytest.mark.parametrize("way", ["whole", "sharded", "split"])
def test_each_process_gets_its_shard_once(tmp_path, way, options):
    for rank in range(3):
        loader = numbered(tmp_path, batch_size=6 if way == "split" else 2, **options)
        batches = (loader.shard(rank, 3) if way == "sharded" else loader).to_torch()
        prepared = prepare_data_loader(batches, None, 3, rank, split_batches=way == "split")
        twin = numbered(tmp_path, batch_size=2, **options).shard(rank, 3)
        assert len(prepared) == len(twin)
        assert [listed(prepared), listed(prepared)] == [listed(twin), listed(twin)]
        assert batches.state_dict() == twin.state_dict()


def test_what_cannot_be_divided_is_refused(tmp_path):
    with pytest.raises(ValueError, match="divides among 3 processes"):
        prepare_data_loader(numbered(tmp_path).to_torch(), None, 3, 0, split_batches=True)
    with pytest.raises(ValueError, match="already rank 1 of 2"):
        prepare_data_loader(numbered(tmp_path).shard(1, 2).to_torch(), None, 3, 0)
    with pytest.raises(ValueError, match="not a shard"):
        prepare_data_loader(numbered(tmp_path).shard(1, 2).to_torch(), None, 2, 1, split_batches=True)


@pytest.mark.parametrize("then", ["loop", "set_epoch", "prepare"])
def test_a_run_can_go_back_to_an_earlier_state(tmp_path, prepare, then):
    with numbered(tmp_path) as loader, numbered(tmp_path) as twin:
        batches, epochs = loader.to_torch(), [listed(twin) for _ in range(4)]
        prepared = prepare(batches)
        listed(prepared), listed(islice(prepared, 2))
        state = batches.state_dict()
        assert [listed(prepared), listed(prepared), listed(prepared)][:2] == epochs[2:]
        batches.load_state_dict(state)
        if then == "set_epoch":
            prepared.set_epoch(1)
        elif then == "prepare":
            prepared = prepare(batches)
        assert [listed(prepared) for _ in range(3)] == [epochs[1][2:], *epochs[2:]]
