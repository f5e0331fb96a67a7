"""Lightning in one process. tests/training/test_distribution.py has two."""

import pytest
import torch

from tests.bridges.lightning_module import Noting, epochs_of, numbers, saving, trainer

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_lightning|lightning_fabric)")


@pytest.mark.parametrize("limit", [1, 3, 5])
def test_each_epoch_has_its_own_order_however_short(limit):
    model, val = Noting(), numbers(shuffle=False).to_torch()
    trainer(max_epochs=4, limit_train_batches=limit).fit(model, numbers().to_torch(), val)
    assert model.trained == [batch for epoch in epochs_of(numbers(), 4) for batch in epoch[:limit]]
    assert model.validated == [*range(20), *list(range(50)) * 4]


@pytest.mark.parametrize("limit", [1, 5])
def test_a_loader_that_was_put_in_a_later_epoch_goes_on_from_there(limit):
    model, loader = Noting(), numbers()
    loader.set_epoch(7)
    trainer(max_epochs=2, limit_train_batches=limit).fit(model, loader.to_torch())
    assert model.trained == [batch for epoch in epochs_of(numbers(), 9)[7:] for batch in epoch[:limit]]


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(("options", "limit"), [({}, 5), ({}, 3), ({"steps_per_epoch": 3}, 3)])
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 1}], ids=["epoch", "step"])
def test_a_run_goes_on_from_any_checkpoint(tmp_path, when, options, limit, validated):
    def fit(*callbacks, path=None):
        model, val = Noting(), numbers(10).to_torch() if validated else None
        run = trainer(*callbacks, max_epochs=3, limit_train_batches=limit)
        run.fit(model, numbers(**options).to_torch(), val, ckpt_path=path)
        return model.trained

    expected = [batch for epoch in epochs_of(numbers(**options), 3) for batch in epoch[:limit]]
    assert fit(saving(tmp_path, **when)) == expected
    for step in (limit + 1, limit + 2, 2 * limit) if when else (limit, 2 * limit):
        assert fit(path=tmp_path / f"step={step}.ckpt") == expected[step:]


def test_predict_gives_every_row_also_from_a_hook():
    class Hooked(Noting):
        def predict_dataloader(self):
            return numbers(47, shuffle=False).to_torch()

    assert torch.cat(trainer().predict(Noting(), numbers(47, shuffle=False).to_torch())).tolist() == [
        *range(47)
    ]
    assert torch.cat(trainer().predict(Hooked())).tolist() == [*range(47)]


def test_overfit_batches_are_the_same_in_every_epoch():
    model = Noting()
    trainer(max_epochs=3, overfit_batches=2).fit(model, numbers().to_torch())
    assert model.trained == [[*range(10)], [*range(10, 20)]] * 3
