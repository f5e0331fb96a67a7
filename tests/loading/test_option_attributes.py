import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import keras_bigdata as kbd

ROWS = np.arange(40)


def add_one(x, rng=None):
    return x + 1


OPTIONS = {
    **{"batch_size": 5, "shuffle": False, "seed": 3, "drop_remainder": True, "steps_per_epoch": 2},
    **{"mix_files": 2, "augment": add_one, "transform": add_one, "pad_to": 4, "pad_value": -1},
    "memory": 10**6,
}


def served(loader):
    return [x.tolist() for (x,) in loader]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_can_be_read_and_setting_it_names_the_way_that_works(name):
    loader, value = kbd.Loader(ROWS), OPTIONS[name]
    default = getattr(loader, name)
    assert default != value
    setattr(loader, name, default)
    with pytest.warns(UserWarning, match=rf"with_options\({name}=") as said:
        setattr(loader, name, value)
    assert said[0].filename == __file__
    assert getattr(loader, name) == default
    assert served(loader) == served(kbd.Loader(ROWS))
    view = loader.with_options(**{name: value})
    assert getattr(view, name) == getattr(pickle.loads(pickle.dumps(view)), name) == value


@pytest.mark.parametrize("name", ["watch", "cache", "cache_size", "storage_options"])
def test_setting_an_option_of_opening_warns_unless_a_subclass_does_it(name, recwarn):
    class Mine(kbd.Loader):
        def __init__(self):
            super().__init__(ROWS)
            setattr(self, name, "mine")

    assert getattr(Mine(), name) == "mine"
    assert not recwarn
    loader = kbd.Loader(ROWS)
    with pytest.warns(UserWarning, match=rf"Pass {name}=\.\.\. to the constructor") as said:
        setattr(loader, name, False)
    assert said[0].filename == __file__
    assert served(loader) == served(kbd.Loader(ROWS))


class Before(kbd.Loader):
    def __init__(self):
        self.batch_size, self.augment, self.labels = "mine", "mine", "mine"
        super().__init__(ROWS, batch_size=4)


class After(kbd.Loader):
    def __init__(self):
        super().__init__(ROWS, batch_size=4)
        self.batch_size = self.labels = "mine"
        configure(self, augment="mine")


def configure(target, **values):
    for name, value in values.items():
        setattr(target, name, value)


class Defaults:
    batch_size = augment = labels = "mine"


class Mixed(kbd.Loader, Defaults):
    def __init__(self):
        super().__init__(ROWS, batch_size=4)


class Delegating:
    def __getattr__(self, name):
        return getattr(SimpleNamespace(batch_size="mine", augment="mine", labels="mine"), name)


class Configured(kbd.Loader, Delegating):
    def __init__(self):
        super().__init__(ROWS, batch_size=4)


@dataclass(eq=False)
class Fields(kbd.Loader):
    batch_size: str
    labels: str
    augment: str = "mine"

    def __post_init__(self):
        super().__init__(ROWS, batch_size=4)


@pytest.mark.parametrize("make", [Before, After, Mixed, Configured, lambda: Fields("mine", "mine")])
def test_a_subclass_keeps_the_names_that_it_takes(make):
    for loader in (make(), copy.copy(make()), make().subset(range(40))):
        assert (loader.batch_size, loader.augment, loader.labels, loader.seed) == ("mine", "mine", "mine", 0)
        assert served(loader) == served(kbd.Loader(ROWS, batch_size=4))


def test_a_subclass_keeps_its_methods_its_errors_and_what_is_set_from_outside():
    class Own(kbd.Loader):
        def __init__(self):
            super().__init__(ROWS, shuffle=False)
            self.pad_value = 1

        def transform(self, x):
            return x + self.pad_value

        @property
        def seed(self):
            return self.misspelt

        def __getitem__(self, index):
            return (self.transform(*super().__getitem__(index)),)

    loader = Own()
    loader.pad_value = 2
    assert served(loader) == [list(range(2, 34)), list(range(34, 42))]
    with pytest.raises(AttributeError, match="misspelt"):
        _ = loader.seed
    with pytest.warns(UserWarning, match="with_options"):
        loader.batch_size = 7
    assert loader.batch_size == 7
