"""The random generators that live outside the model."""

import random
from typing import Any

import keras
import numpy as np

from keras_bigdata.training.keras_link import global_seed_state


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": [version, np.array(words, "uint32"), gauss],
        "numpy": np.random.get_state(legacy=False),
    }
    if (seed := global_seed_state(create=False)) is not None:
        state["keras"] = np.asarray(seed.numpy())
    if keras.backend.backend() == "torch":
        import torch

        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [device.numpy() for device in torch.cuda.get_rng_state_all()]
    return state


def restore(state: dict[str, Any]) -> None:
    # First, because creating this generator draws from Python's.
    if "keras" in state:
        global_seed_state(create=True).assign(state["keras"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    if "torch" in state and keras.backend.backend() == "torch":
        import torch

        torch.set_rng_state(torch.tensor(state["torch"], device="cpu"))
        for device, saved in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.tensor(saved, device="cpu"), device)
