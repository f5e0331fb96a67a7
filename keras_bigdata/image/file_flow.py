"""What the flows over picture files have in common."""

import copy
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_bigdata.image import cautions, defaults, pictures, splitting
from keras_bigdata.image.decoding import Decoding
from keras_bigdata.image.iterator import Iterator
from keras_bigdata.image.prefetcher import Recipe
from keras_bigdata.image.stored import subset_rows

_CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
_NAMED_IN_WARNING = 20


class FileFlow(Iterator):
    allowed_class_modes: set[str | None]
    class_indices: dict[Any, int]
    classes: Any
    class_mode: str | None
    filenames: list[str]
    dtype: Any
    _filepaths: list[str]
    _sample_weight: Any = None

    def set_processing_attrs(
        self,
        image_data_generator: Any,
        target_size: Sequence[int],
        color_mode: str,
        data_format: str | None,
        save_to_dir: Any,
        save_prefix: str,
        save_format: str,
        subset: str | None,
        interpolation: str,
        keep_aspect_ratio: bool,
    ) -> None:
        """Check and keep the options for reading and saving pictures."""
        pictures.check_color_mode(color_mode)
        subset_rows(0, subset, image_data_generator)
        self.image_data_generator, self.subset = image_data_generator, subset
        self.color_mode, self.data_format = color_mode, defaults.layout(data_format)
        self.target_size = size = tuple(target_size)
        self.interpolation, self.keep_aspect_ratio = interpolation, keep_aspect_ratio
        self.save_to_dir, self.save_prefix, self.save_format = save_to_dir, save_prefix, save_format
        channels = _CHANNELS[color_mode]
        self.image_shape = (*size, channels) if self.data_format == "channels_last" else (channels, *size)
        self.skipped: list[str] = []
        self.split = None
        if subset is not None:
            share = image_data_generator._validation_split
            self.split = (0, share) if subset == "validation" else (share, 1)

    @property
    def split(self) -> Any:
        """The bounds of `subset` as fractions, or a value that equals None. Call it to divide the flow.

        The call takes the arguments of `Loader.split`, and gives a flow for each part. Only the first
        is shuffled.

        >>> train, val = flow.split([0.8, 0.2], stratify=True)
        """
        return splitting.callable_as(vars(self).get("split"), self._parts)

    @split.setter
    def split(self, value: Any) -> None:
        vars(self)["split"] = value

    def _parts(self, fractions: Sequence[float], *, stratify: Any = False, **options: Any) -> tuple[Any, ...]:
        if not type(self).__module__.startswith(f"{__package__}."):
            raise TypeError(
                f"split() cannot know what else {type(self).__name__} keeps for each sample. Split a "
                "DataFrame of the files, and make a flow of each part."
            )
        labels = None
        if stratify is True:
            labels = getattr(self, "classes", None)
            if labels is None or any(isinstance(label, list) for label in labels):
                raise ValueError("This flow has no single class for each sample. Give stratify an array.")
            labels = np.asarray(labels)
        parts = splitting.split_rows(self.n, labels, fractions, stratify=stratify, **options)
        flows = tuple(copy.copy(self) for _ in parts)
        for flow, rows in zip(flows, parts, strict=True):
            flow._restart_with(rows, self.shuffle and flow is flows[0])
        return flows

    def _restart_with(self, rows: np.ndarray, shuffle: bool) -> None:
        def chosen(column: Any) -> Any:
            return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]

        attributes = vars(self)
        for name in ("filenames", "_filepaths", "classes", "_sample_weight", "_targets"):
            if name == "_targets" and self.class_mode == "multi_output":
                attributes[name] = list(map(chosen, attributes[name]))
            elif attributes.get(name) is not None:
                attributes[name] = chosen(attributes[name])
        self.samples = len(rows)
        options = ("workers", "use_multiprocessing", "max_queue_size", "memory")
        Iterator.__init__(
            self,
            len(rows),
            self.batch_size,
            shuffle,
            self.seed,
            **{name: getattr(self, name) for name in options},
        )

    def _set_class_mode(self, class_mode: str | None) -> None:
        if class_mode not in self.allowed_class_modes:
            known = ", ".join(sorted(map(repr, self.allowed_class_modes)))
            raise ValueError(f"class_mode={class_mode!r} is unknown here. Use one of {known}.")
        self.class_mode = class_mode

    def _readable(self, paths: list[str]) -> np.ndarray:
        """A mask of the files that decode. The others are put in `skipped`, and named in a warning."""
        failed = np.array(self._decoding().unreadable(paths), bool)
        self.skipped = [paths[row] for row in np.flatnonzero(failed)]
        if self.skipped:
            more = ", ..." if len(self.skipped) > _NAMED_IN_WARNING else ""
            warnings.warn(
                f"Left out {len(self.skipped):,} unreadable image file(s), which the flow's `skipped` lists: "
                f"{', '.join(self.skipped[:_NAMED_IN_WARNING])}{more}",
                stacklevel=4,
            )
        return ~failed

    @property
    def filepaths(self) -> list[str]:
        return self._filepaths

    @property
    def labels(self) -> Any:
        return self.classes

    @property
    def sample_weight(self) -> Any:
        return self._sample_weight

    def _decoding(self) -> Decoding:
        return Decoding(self.color_mode, tuple(self.target_size), self.interpolation, self.keep_aspect_ratio)

    def _recipe(self) -> Recipe:
        decoding, paths = self._decoding(), self.filepaths
        warn = functools.partial(cautions.first_only, vars(self).setdefault("_clipping", {}))
        load = functools.partial(decoding.load, paths, self.data_format == "channels_first", warn)
        return Recipe.of(self, load, self.image_shape, defaults.floatx(), (decoding, len(paths)))

    def _with_labels(self, x: np.ndarray, rows: Any) -> Any:
        y: Any
        if self.class_mode == "input":
            y = x.copy()
        elif self.class_mode == "raw":
            y = self.labels[rows]
        elif self.class_mode == "multi_output":
            y = tuple(column[rows] for column in self.labels)
        elif self.class_mode == "categorical":
            y = np.zeros((len(rows), len(self.class_indices)), self.dtype)
            for hot, row in zip(y, rows, strict=True):
                hot[self.classes[row]] = 1
        elif self.class_mode in ("binary", "sparse"):
            y = np.array([self.classes[row] for row in rows], self.dtype)
        else:
            return x
        return (x, y) if self.sample_weight is None else (x, y, self.sample_weight[rows])

    def _contents(self) -> list[Any]:
        contents: list[Any] = [
            list(map(int, self.image_shape)),
            [os.path.basename(p) for p in self.filepaths],
        ]
        if self.class_mode == "multi_output":
            contents += self.labels
        elif self.class_mode not in ("input", None):
            contents.append(self.labels)
        return contents


def announce(count: int, what: str, classes: int | None) -> None:
    """The line that scripts and their readers expect of a new flow."""
    line = f"Found {count} {what}{'' if classes is None else f' belonging to {classes} classes'}."
    if keras.config.is_interactive_logging_enabled():
        print(line, flush=True)
