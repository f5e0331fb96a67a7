"""`import keras_bigdata` is enough for `load_model`, before Keras or after it."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOAD = """
import sys
import {}
assert "keras_bigdata.training.accumulation" not in sys.modules
optimizer = keras.saving.load_model("tests/training/accumulation/mid_window_format_1.keras").optimizer
assert type(optimizer) is keras_bigdata.GradientAccumulation and optimizer.pending == 2
"""


@pytest.mark.parametrize("imports", ["keras, keras_bigdata", "keras_bigdata, keras"])
def test_a_plain_import_lets_a_saved_model_load(imports):
    subprocess.run([sys.executable, "-c", LOAD.format(imports)], cwd=ROOT, check=True, timeout=240)
