from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

import keras_bigdata as kbd
from tests.loading.rows import numbered, row_set, save_parts, served

LABELS = np.repeat([0, 1, 2], [120, 60, 20])
FORMS = {
    "integers": LABELS,
    "floats": LABELS.astype(np.float32),
    "column": LABELS[:, None].astype(np.uint8),
    "one-hot": np.eye(3, dtype=np.float32)[LABELS],
    "smoothed": np.eye(3)[LABELS] * 0.7 + 0.1,
}
RARE = np.repeat([0, 1], [990, 10])


@settings(max_examples=30)
@given(st.integers(40, 200), st.booleans(), st.booleans(), st.booleans(), st.integers(0, 99))
def test_splits_are_disjoint_and_complete_and_no_group_is_on_two_sides(n, stratify, grouped, shuffle, seed):
    rng = np.random.default_rng(seed)
    groups, rows = rng.integers(0, 12, n) * 1000, rng.permutation(n)[: n - 5]
    view = numbered(rng.integers(0, 3, n), batch_size=64).subset(rows)
    options = {"stratify": stratify and shuffle, "groups": groups if grouped else None, "shuffle": shuffle}
    parts = [served(part) for part in view.split([0.6, 0.25, 0.15], seed=seed, **options)]
    assert sorted(np.concatenate(parts)) == sorted(rows)
    if grouped:
        assert sum(len(set(groups[part])) for part in parts) == len(set(groups[rows]))


@pytest.mark.parametrize("labels", [*FORMS.values(), np.array(["b", "a", "c"])[LABELS]], ids=[*FORMS, "text"])
def test_stratify_takes_labels_in_every_form(labels):
    parts = numbered(labels).split([0.8, 0.1, 0.1], stratify=True)
    assert [np.bincount(LABELS[served(part)]).tolist() for part in parts] == [
        [96, 48, 16],
        [12, 6, 2],
        [12, 6, 2],
    ]


def test_stratify_finds_the_output_with_classes_or_takes_an_array():
    target = np.linspace(0, 1, 200)
    for loader, stratify in [
        (kbd.Loader(np.arange(200), (target, LABELS)), True),
        (numbered(target), LABELS),
    ]:
        _, val = loader.split([0.9, 0.1], stratify=stratify)
        assert np.bincount(LABELS[served(val)]).tolist() == [12, 6, 2]


def test_a_split_depends_on_its_own_seed_alone():
    one, other = numbered(LABELS), numbered(LABELS, seed=5, batch_size=7, shuffle=False)
    assert row_set(one.split([0.8, 0.2])[1]) == row_set(other.split([0.8, 0.2])[1])
    assert row_set(one.split([0.8, 0.2])[1]) != row_set(one.split([0.8, 0.2], seed=1)[1])


def test_only_the_first_part_keeps_the_options_for_training(tmp_path):
    loader = kbd.Loader(
        save_parts(tmp_path, [25] * 4),
        batch_size=8,
        drop_remainder=True,
        steps_per_epoch=2,
        mix_files=2,
        workers=2,
        augment=lambda x, rng: (x + 0.5,),
        transform=lambda x: (-x,),
    )
    train, val = loader.split([0.7, 0.3], shuffle=False)
    assert len(train) == 2 and np.all(served(train) % 1 == 0.5)
    assert [len(x) for (x,) in val] == [8, 8, 8, 6] and val.workers == 2
    assert served(val).tolist() == list(range(-70, -100, -1))


def test_a_chronological_split_leaves_its_gap_before_each_cut():
    parts = numbered(np.zeros(100)).split([0.6, 0.2, 0.2], shuffle=False, gap=5)
    assert [row_set(part) for part in parts] == [set(range(55)), set(range(60, 75)), set(range(80, 100))]


def test_groups_by_file(tmp_path):
    sizes = [30, 0, 10, 25, 10, 25]
    files = np.repeat(np.arange(6), sizes)
    parts = kbd.Loader(save_parts(tmp_path, sizes)).split([0.8, 0.1, 0.1], groups="file")
    assert [set(files[served(part)]) for part in parts] in ([{0, 3, 5}, {2}, {4}], [{0, 3, 5}, {4}, {2}])


def test_groups_may_be_text_a_file_or_given_for_a_view_alone(tmp_path):
    ids, rows = np.array([f"patient {row % 7}" for row in range(200)]), np.arange(199, 49, -1)
    np.save(tmp_path / "ids.npy", ids)
    view = numbered(LABELS).subset(rows)
    found = [
        row_set(view.split([0.7, 0.3], groups=g)[1]) for g in (ids.tolist(), tmp_path / "ids.npy", ids[rows])
    ]
    assert found[0] == found[1] == found[2]
    assert set(ids[list(found[0])]).isdisjoint(ids[list(set(rows) - found[0])])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda loader: loader.split([0.8, 0.1]), "sum to 1"),
        (lambda loader: loader.split(0.8), "sum to 1"),
        (lambda loader: loader.split([1.2, -0.2]), "positive"),
        (lambda loader: loader.split([0.999, 0.001]), "would be empty"),
        (lambda loader: loader.split([0.5, 0.5], gap=3), "shuffle=False"),
        (lambda loader: loader.split([0.5, 0.5], gap=-1, shuffle=False), "gap=-1"),
        (lambda loader: loader.split([0.5, 0.5], gap=100, shuffle=False), "once the gap"),
        (lambda loader: loader.split([0.5, 0.5], gap=1, shuffle=False, stratify=True), "Leave stratify out"),
        (lambda loader: loader.split([0.5, 0.5], seed=None), "seed=None"),
        (lambda loader: loader.split([0.5, 0.5], groups="file"), "at least 2 groups"),
        (lambda loader: loader.split([0.5, 0.5], groups=[1, 2]), "has 2 values"),
        (lambda loader: loader.split([0.5, 0.5], groups=np.full(200, np.nan)), "row 0 holds nan"),
        (lambda loader: loader.split([0.5, 0.5], stratify=np.linspace(0, 1, 200)), "row 1 .* bins"),
        (lambda loader: loader.split([0.5, 0.5], stratify=np.ones((200, 3))), "not one-hot"),
        (lambda loader: loader.subset([1, 2, 1, 3]).split([0.5, 0.5]), "repeats rows"),
        (lambda loader: loader.balanced().split([0.5, 0.5]), "Split first"),
        (lambda loader: loader.balanced().folds(2), "Split first"),
        (lambda loader: loader.folds(1), "k=1"),
        (lambda loader: loader.folds(4, groups=LABELS), "at least 4 groups"),
        (lambda loader: loader.balanced({0: 1, 1: 1}), "classes in these rows: 0, 1, 2"),
        (lambda loader: loader.balanced({0: 1, 1: 1, 2: 1, 3: 1}), "no other"),
        (lambda loader: loader.balanced([1, 1]), "each of 3 classes"),
        (lambda loader: loader.balanced([1, -1, 1]), "from 0 up"),
        (lambda loader: loader.balanced([1, 1e-9, 1]), "less than one"),
        (lambda _: kbd.Loader(LABELS).class_weights(), "has no y"),
        (lambda _: kbd.Loader(LABELS, (LABELS, LABELS)).balanced(), "2 of the 2"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(call, message):
    with pytest.raises(ValueError, match=message):
        call(numbered(LABELS))


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("groups", [None, np.arange(200) // 4])
def test_folds_validate_each_row_once(stratify, groups):
    pairs = [(served(a), served(b)) for a, b in numbered(LABELS).folds(5, stratify=stratify, groups=groups)]
    assert sorted(np.concatenate([val for _, val in pairs])) == list(range(200))
    for train, val in pairs:
        assert sorted([*train, *val]) == list(range(200))
        assert len(val) == 40 and val.tolist() == sorted(val) and train.tolist() != sorted(train)
        assert not stratify or np.bincount(LABELS[val]).tolist() == [24, 12, 4]
        assert groups is None or set(groups[train]).isdisjoint(groups[val])


@pytest.mark.parametrize("labels", FORMS.values(), ids=FORMS)
def test_class_weights_equal_scikit_learn_on_the_view(labels):
    train, _ = numbered(labels).split([0.7, 0.3])
    expected = compute_class_weight("balanced", classes=np.arange(3), y=LABELS[served(train)])
    weights = train.class_weights()
    assert weights == pytest.approx(dict(enumerate(expected)))
    assert {(type(label), type(weight)) for label, weight in weights.items()} == {(int, float)}


def test_a_balanced_pass_is_even_and_keeps_its_length():
    loader = numbered(RARE).balanced()
    first, second = served(loader), served(loader)
    assert np.bincount(RARE[first]).tolist() == np.bincount(RARE[second]).tolist() == [500, 500]
    assert set(np.bincount(first)[990:]) == {50}
    assert set(first) | set(second) == set(range(1000))
    assert all(np.array_equal(RARE[x], y) for x, y in loader)
    assert loader.class_weights() == {0: 1, 1: 1}


@pytest.mark.parametrize("shares", [{"cat": 3, "dog": 1}, {0: 0.25, 1: 0.75}, [1, 3]])
def test_shares_by_name_by_number_and_in_order(shares):
    loader = numbered(np.array(["dog", "cat"])[RARE], class_names=["dog", "cat"])
    assert np.bincount(served(loader.balanced(shares), 1)).tolist() == [250, 750]


def test_a_balanced_training_part_serves_no_held_out_row():
    train, val = numbered(RARE).split([0.8, 0.2], stratify=True)
    assert row_set(train.balanced()).isdisjoint(row_set(val))


def test_only_labels_are_read(tmp_path):
    (path,) = save_parts(tmp_path, [200])
    loader = kbd.Loader(path, LABELS)
    (tmp_path / "part_0.npy").write_bytes(b"")
    train, _ = loader.split([0.8, 0.2], stratify=True)
    assert len(train.balanced()) == 5 and len(train.class_weights()) == 3
    with pytest.raises(kbd.DataError):
        train[0]


def test_a_chronological_split_follows_a_subset_that_was_sorted_by_time():
    by_time = np.random.default_rng(0).permutation(100)
    time = np.argsort(by_time)
    view = numbered(time % 2, shuffle=False).subset(by_time)

    def times(**options):
        return [time[served(part)].tolist() for part in view.split([0.8, 0.2], shuffle=False, **options)]

    past, future = list(range(80)), list(range(80, 100))
    assert times() == times(stratify=True) == times(groups=time // 10) == [past, future]
    assert times(gap=5) == [past[:-5], future]


DAYS = np.arange(200) // 10
DATES = pd.Series(pd.to_datetime(DAYS, unit="D"))
IDS = {
    "file names": [f"day_{day}.npy" for day in DAYS],
    "paths": [Path(f"day_{day}") for day in DAYS],
    "column of paths": pd.Series([Path(f"day_{day}") for day in DAYS]),
    "dates": DATES.dt.date,
    "zoned times": DATES.dt.tz_localize("UTC"),
    "periods": DATES.dt.to_period("D"),
    "bins": pd.qcut(np.arange(200), 20),
}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_groups_and_strata_may_be_file_names_dates_or_bins(ids):
    loader = numbered(LABELS)
    grouped = np.bincount(DAYS[served(loader.split([0.8, 0.2], groups=ids)[1])])
    assert grouped[grouped > 0].tolist() == [10] * 4
    assert np.bincount(DAYS[served(loader.split([0.8, 0.2], stratify=ids)[1])]).tolist() == [2] * 20


def test_a_missing_date_is_no_group():
    with pytest.raises(kbd.DataError, match="row 10 holds NaT"):
        numbered(LABELS).split([0.8, 0.2], groups=DATES.where(DAYS != 1).dt.date)
