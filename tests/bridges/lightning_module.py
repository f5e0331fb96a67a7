"""A LightningModule that notes the rows that it is given."""

import numpy as np
import pytorch_lightning as pl
import torch

import keras_bigdata as kbd


def numbers(rows=50, **options):
    return kbd.Loader(np.arange(rows), **{"batch_size": 10, **options})


def epochs_of(loader, count):
    """The batches of the next epochs of a plain loader."""
    return [[x.tolist() for (x,) in loader] for _ in range(count)]


class Noting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, index):
        self.trained.append(batch[0].tolist())
        return self.layer(batch[0].float()[:, None]).mean()

    def validation_step(self, batch, index):
        self.validated.extend(batch[0].tolist())

    def predict_step(self, batch, index):
        return batch[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet, **options
    )


def saving(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)
