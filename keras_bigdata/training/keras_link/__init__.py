"""Every private name and undocumented call order of Keras that the sequences and callbacks rest on.

Keras tells a sequence neither which call is reading it nor how far training has got, permutes its
batches, and calls its hooks at the wrong times. But its data adapter reads `workers` while being built, and
the calling frames then hold the adapter, the epoch iterator and the call. From there on the loop over an
epoch is ours. tests/training/test_keras_link.py checks each assumption.
"""

from keras_bigdata.training.keras_link.running_fit import (
    fit_donates_state,
    fit_on,
    is_running,
    move_callback,
    running_call,
    siblings,
)
from keras_bigdata.training.keras_link.takeover import FitLink
from keras_bigdata.training.keras_link.training_state import (
    CALLBACK_STATE,
    build_for_fit,
    global_seed_state,
    retrace,
    set_initial_epoch,
    trained_by,
    variable_scope,
)

__all__ = [
    "CALLBACK_STATE",
    "FitLink",
    "build_for_fit",
    "fit_donates_state",
    "fit_on",
    "global_seed_state",
    "is_running",
    "move_callback",
    "retrace",
    "running_call",
    "set_initial_epoch",
    "siblings",
    "trained_by",
    "variable_scope",
]
