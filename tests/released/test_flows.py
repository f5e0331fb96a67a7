"""An image flow gives the order and the transforms that its seed gave in the release."""

import pytest

from tests.released import flows
from tests.released.fixture_files import read

RELEASED = read("flows")


@pytest.mark.parametrize("name", RELEASED)
def test_a_flow_gives_the_released_batches(name, tmp_path):
    today = flows.served(name, tmp_path)
    assert today["y"] == RELEASED[name]["y"]
    assert today["x"] == pytest.approx(RELEASED[name]["x"], abs=flows.TOLERANCE)
