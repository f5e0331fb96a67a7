"""Which parts of a split are for training, going by their names."""

import re
from collections.abc import Sequence

_TRAINING = re.compile(r"(pre)?train(ing)?(set|data|val)?|trn|tr|learn(ing)?")
_EVALUATION = re.compile(
    r"(val|valid|validate|validation|te?st|testing|dev|eval|evaluation|holdout|heldout)(set|data)?"
)
_NEGATIONS = {"no", "non", "not"}


def training_parts(names: Sequence[str]) -> list[str]:
    """Such as training or train_2. train_dev is one only where nothing else is."""
    found = [name for name in names if _has_word(name, _TRAINING) and _NEGATIONS.isdisjoint(_words(name))]
    return [name for name in found if not _has_word(name, _EVALUATION)] or found


def unknown_parts(names: Sequence[str]) -> list[str]:
    """The names that say neither training nor evaluation."""
    return [name for name in names if not (_has_word(name, _TRAINING) or _has_word(name, _EVALUATION))]


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _words(name)))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)
