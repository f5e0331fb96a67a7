"""A seed gives the batches that it gave in the release, and the release's loader states go on."""

import pytest

from tests.released import batches
from tests.released.fixture_files import read
from tests.released.layouts import LARGE_LAYOUTS

# A small memory is meant to bring out other orders, and the loader says that they mix poorly.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ORDERS, STATES = read("orders"), read("loader_states")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


def by_part(digests):
    return {
        f"{options}: {part}": digest
        for options, line in digests.items()
        for part, digest in zip(["batches", "state", "position"], line.split(), strict=True)
    }


def test_every_case_has_a_fixture_and_none_was_dropped():
    assert ORDERS.keys() == {*batches.CASES, *LARGE_LAYOUTS}
    assert STATES.keys() == batches.STATES.keys()


@pytest.mark.parametrize("case", batches.CASES)
def test_batches_states_and_positions_are_the_released_ones(case, root):
    assert by_part(batches.orders(case, root)) == by_part(ORDERS[case])


@pytest.mark.parametrize("name", LARGE_LAYOUTS)
def test_large_data_comes_in_the_released_order(name, root):
    assert batches.large_orders(name, root) == ORDERS[name]


@pytest.mark.parametrize("name", batches.STATES)
def test_a_released_state_goes_on_with_the_released_batches(name, root):
    # The saved shuffle wins over the one that this memory would give.
    view = batches.views(*batches.STATES[name], "large", root)[0]
    with view:
        view.load_state_dict(STATES[name]["state"])
        assert view.state_dict() == STATES[name]["state"]
        assert batches.digest([batches.listed(view), batches.listed(view)]) == STATES[name]["then"]
