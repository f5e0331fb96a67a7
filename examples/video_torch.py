"""Train in PyTorch on a raw video memmap that is sorted by class, two clips at a time, with accumulation.

    python examples/video_torch.py [FOLDER --clip 60 224 224 3]

FOLDER holds video.dat (uint8) and labels.dat (int32). Without it, small ones are made in a temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import keras_bigdata as kbd


def make_data(folder, clip):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(3, dtype="int32"), 40)
    labels.tofile(folder / "labels.dat")
    with open(folder / "video.dat", "wb") as file:
        for label in labels:
            frames = rng.integers(0, 160, clip, dtype="uint8")
            frames[..., label % clip[-1]] += 90
            frames.tofile(file)


def mirror(frames, label, *, rng):
    return (frames[:, :, ::-1] if rng.random() < 0.5 else frames), label


class Classifier(torch.nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.convolution = torch.nn.Conv3d(channels, 8, 3, stride=2)
        self.head = torch.nn.Linear(8, classes)

    def forward(self, clips):
        # Clips stay uint8 until they are on the device: a quarter of the bytes to move.
        clips = clips.permute(0, 4, 1, 2, 3) / 127.5 - 1
        return self.head(self.convolution(clips).relu().mean(dim=(2, 3, 4)))


def train_epoch(model, optimizer, batches, steps, device):
    samples = 0
    for step, (clips, labels) in enumerate(batches, 1):
        logits = model(clips.to(device, non_blocking=True))
        torch.nn.functional.cross_entropy(logits, labels.to(device).long(), reduction="sum").backward()
        samples += len(labels)
        if step % steps == 0 or step == len(batches):
            # Dividing by the true count keeps a short last window equal to one big batch.
            for parameter in model.parameters():
                parameter.grad /= samples
            optimizer.step()
            optimizer.zero_grad()
            samples = 0


@torch.no_grad()
def accuracy(model, part, device):
    right = [model(clips.to(device)).argmax(1).cpu() == labels for clips, labels in part.to_torch()]
    return torch.cat(right).float().mean().item()


def train(folder, clip, epochs, steps):
    video = kbd.open_array(folder / "video.dat", dtype="uint8", shape=(-1, *clip))
    labels = kbd.open_array(folder / "labels.dat", dtype="int32", shape=(-1,))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Classifier(clip[-1], int(labels[:].max()) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    with kbd.Loader(video, labels, batch_size=2, augment=kbd.per_sample(mirror)) as loader:
        training, validation, test = loader.split([0.8, 0.1, 0.1], stratify=True)
        batches = training.to_torch(pin_memory=device == "cuda")
        for epoch in range(epochs):
            train_epoch(model, optimizer, batches, steps, device)
            print(f"epoch {epoch + 1}: val accuracy {accuracy(model, validation, device):.2f}")
        print(f"test accuracy {accuracy(model, test, device):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument(
        "--clip", type=int, nargs=4, default=[6, 16, 16, 3], help="frames height width channels"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16, help="batches for each update")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            make_data(Path(scratch), arguments.clip)
        train(arguments.folder or Path(scratch), arguments.clip, arguments.epochs, arguments.steps)


if __name__ == "__main__":
    main()
