import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def public_files():
    """Real files from other writers, kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "public-files"
    if not folder.is_dir():
        pytest.skip("../shared/public-files is absent")
    return folder
