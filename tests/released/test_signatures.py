"""Every call and command line that worked in the release is still accepted, and means the same."""

import pytest

from tests.released import command, signatures
from tests.released.fixture_files import read


def test_the_released_names_keep_their_signatures(tmp_path):
    assert signatures.breaks(read("signatures"), signatures.describe(tmp_path, inherited=True)) == {}


def test_the_command_keeps_its_flags_its_reports_and_its_shuffle(tmp_path):
    today = command.describe(tmp_path)
    released = read("command")
    assert [
        f"{part}: {fact}" for part in released for fact in released[part] if fact not in today[part]
    ] == []


@pytest.mark.parametrize(
    ("today", "compatible"),
    [
        (lambda x, y=1, *, seed=0, gap=2, **options: None, True),
        (lambda x, y=1, *, new=None, gap=2, seed=0, **others: None, True),
        (lambda x=None, y=1, *, seed=0, gap=2, **options: None, True),
        (lambda x, y, *, seed=0, gap=2, **options: None, False),
        (lambda x, y=1, *, new, seed=0, gap=2, **options: None, False),
        (lambda x, y=1, *, seed=0, **options: None, False),
        (lambda x, y=1, *, seed=0, gap=2: None, False),
        (lambda x, labels=1, *, seed=0, gap=2, **options: None, False),
        (lambda y, x=1, *, seed=0, gap=2, **options: None, False),
        (lambda x, y=True, *, seed=0, gap=2, **options: None, False),
        (lambda x, y=1, *, seed=1, gap=2, **options: None, False),
        (lambda x, *, y=1, seed=0, gap=2, **options: None, False),
        (lambda x, /, y=1, *, seed=0, gap=2, **options: None, False),
    ],
)
def test_only_a_new_keyword_option_counts_as_compatible(today, compatible):
    released = signatures.parameters(lambda x, y=1, *, seed=0, gap=2, **options: None)
    assert signatures.accepts_every_call(released, signatures.parameters(today)) is compatible
