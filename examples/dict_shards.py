"""Train in a plain PyTorch loop on shards written as np.save(path, {"batch_x": ..., "batch_y": ...}).

Batches mix rows from all training files, no file is loaded whole, and a CSV gives each file's split.

    python examples/dict_shards.py [FOLDER]

FOLDER holds the shards in shards/, and splits.csv. Without it, small ones are made in a temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import keras_bigdata as kbd


def make_data(folder):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(8, 4)).astype("float32")
    (folder / "shards").mkdir()
    lines = ["file,split"]
    for number, split in enumerate(["train"] * 10 + ["val"] * 2 + ["test"] * 2):
        x = rng.normal(size=(300, 16, 8)).astype("float32")
        np.save(folder / "shards" / f"part_{number}.npy", {"batch_x": x, "batch_y": x.mean(axis=1) @ truth})
        lines.append(f"part_{number}.npy,{split}")
    (folder / "splits.csv").write_text("\n".join(lines))


@torch.no_grad()
def measure(model, batches):
    total = count = 0
    for x, y in batches:
        total += torch.nn.functional.mse_loss(model(x.float()), y.float()).item() * len(x)
        count += len(x)
    return total / count


def train(folder, epochs):
    x = kbd.open_array(folder / "shards", "batch_x")
    y = kbd.open_array(folder / "shards", "batch_y")
    with kbd.Loader(x, y, batch_size=256) as loader:
        parts = {name: part.to_torch() for name, part in loader.split_by(folder / "splits.csv").items()}
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(np.prod(x.shape[1:]), y.shape[1]))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        print(f"before: val loss {measure(model, parts['val']):.4f}")
        for epoch in range(epochs):
            for inputs, targets in parts["train"]:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs.float()), targets.float()).backward()
                optimizer.step()
            print(f"epoch {epoch + 1}: val loss {measure(model, parts['val']):.4f}")
        print(f"test loss {measure(model, parts['test']):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            make_data(Path(scratch))
        train(arguments.folder or Path(scratch), arguments.epochs)


if __name__ == "__main__":
    main()
