"""One rank of Lightning, and then of Accelerate, on gloo."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration

from tests.bridges.lightning_module import Noting, epochs_of, numbers, saving, trainer
from tests.training.engines.problem import report

# This tells both that the processes have been started for them.
os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE="2")
folder, ddp = Path(sys.argv[1]), {"strategy": "ddp", "devices": 2}


class Hooked(Noting):
    def train_dataloader(self):
        return numbers(47).to_torch()


def fit(model, batches=None, *callbacks, path=None):
    trainer(*callbacks, max_epochs=3, **ddp).fit(model, batches, ckpt_path=path)
    return model.trained


results = {
    # First, so that the bridge is imported while Lightning is watching the DataLoader class.
    "hook": fit(Hooked(), None, saving(folder / "epochs")),
    "whole": fit(Noting(), numbers(47).to_torch(), saving(folder / "steps", every_n_train_steps=4)),
    "sharded": fit(Noting(), numbers(47).shard().to_torch()),
    "from_epoch": fit(Hooked(), path=folder / "epochs" / "step=3.ckpt"),
    "from_step": fit(Noting(), numbers(47).to_torch(), path=folder / "steps" / "step=4.ckpt"),
    "predicted": torch.cat(trainer(**ddp).predict(Noting(), numbers(47, shuffle=False).to_torch())).tolist(),
}

accelerator = Accelerator(cpu=True)
batches = numbers(47).to_torch()
prepared = accelerator.prepare(batches)
accelerator.register_for_checkpointing(batches)
results["prepared"] = []
for _ in range(3):
    for (x,) in prepared:
        results["prepared"].append(x.tolist())
        if len(results["prepared"]) == 4:
            accelerator.save_state(folder / "state")
accelerator.wait_for_everyone()

for name, options in {"gathered": {}, "dispatched": {"dispatch_batches": True}}.items():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    val = accelerator.prepare(numbers(47, shuffle=False).to_torch())
    results[name] = torch.cat([accelerator.gather_for_metrics(x) for (x,) in val]).tolist()

accelerator = Accelerator(cpu=True)
batches = numbers(47).to_torch()
prepared = accelerator.prepare(batches)
accelerator.register_for_checkpointing(batches)
accelerator.load_state(folder / "state")
results["from_state"] = [batch for epoch in epochs_of(prepared, 2) for batch in epoch]
report(**results)
accelerator.wait_for_everyone()
