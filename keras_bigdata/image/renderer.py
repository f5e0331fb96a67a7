"""Turning a batch of stored images into augmented ones, with the draws that the original would make.

The original draws an image's parameters, runs the user's code on it, and goes on to the next image, all from
`np.random`. If that code draws too, we must do the same, and only one thread can. If it does not, which the
first batch shows, all parameters can be drawn at once from private random state, on any thread.
"""

import operator
from typing import Any

import numpy as np

from keras_bigdata.base.arguments import overridden
from keras_bigdata.image import cautions, parameters, randomness, transforms
from keras_bigdata.image.randomness import Rng, State

_SETTINGS = (
    *("featurewise_center", "featurewise_std_normalization", "mean", "std"),
    *("samplewise_center", "samplewise_std_normalization", "zca_whitening", "zca_whitening_matrix"),
    *("rotation_range", "width_shift_range", "height_shift_range", "shear_range", "zoom_range"),
    *("channel_shift_range", "brightness_range", "horizontal_flip", "vertical_flip", "correct_geometry"),
    *("fill_mode", "cval", "interpolation_order", "rescale", "preprocessing_function", "data_format"),
    *("get_random_transform", "apply_transform", "standardize"),
)


def _settings(generator: Any) -> list[Any]:
    values = [generator, *map(getattr(generator, "__dict__", {}).get, _SETTINGS)]
    return values + [item for value in values if type(value) is list for item in value]


class Renderer:
    """Renders for a generator as it is set now. The generator may be None, or any object with its methods.

    Images of the given shape are worked on as `work_dtype`, and stored in an `out` array of any dtype.
    """

    def __init__(self, generator: Any, shape: tuple[int, ...], work_dtype: Any) -> None:
        self.generator, self._work_dtype = generator, np.dtype(work_dtype)
        self._settings = _settings(generator)
        own = [
            not overridden(generator, n) for n in ("get_random_transform", "apply_transform", "standardize")
        ]
        self._batched = own[0] and own[1] and self._work_dtype == np.float32
        self._own_standardize = own[2] and not generator.preprocessing_function
        self.has_user_code = generator is not None and not (all(own) and self._own_standardize)
        # Whether the user's code draws from np.random; None until a batch has shown it.
        self.draws: bool | None = (None if own[0] else True) if self.has_user_code else False
        if own[0]:
            self._sampler = parameters.TransformSampler(generator, shape)
            cautions.geometry(generator, shape)

    def is_current(self, generator: Any) -> bool:
        now = _settings(generator)
        return len(now) == len(self._settings) and all(map(operator.is_, now, self._settings))

    def review(self, images: Any) -> None:
        """Give the warnings that these images call for. Those of a worker process would be lost."""
        if hasattr(self.generator, "_warned"):
            cautions.unfitted(self.generator)
            if self.generator.brightness_range is not None:
                cautions.blackout(self.generator, images)

    def render(self, images: Any, out: np.ndarray, source: Rng) -> None:
        """Fill `out`. It may borrow `np.random`, so it is for the caller's thread or a process of its own."""
        if not self.has_user_code or (self.draws is False and source is np.random):
            self.attempt(images, out, source)
            return
        start = source.get_state()
        if self.draws is False and self.attempt(images, out, source):
            return
        source.set_state(start)
        with randomness.lent(source):
            self._one_by_one(images, out)
        if not self.draws and len(out):
            unaided = np.random.RandomState()
            unaided.set_state(start)
            self._sampler.draw(unaided, len(out))
            self.draws = not randomness.same(unaided.get_state(), source.get_state())

    def attempt(self, images: Any, out: np.ndarray, source: Rng) -> bool:
        """Fill `out` without touching `np.random`. False if the user's code may have drawn from it."""
        generator = self.generator
        if generator is None:
            for at, image in enumerate(images):
                out[at] = image
            return True
        before = np.random.get_state() if self.has_user_code and source is not np.random else None
        if self._batched:
            self._all_at_once(images, out, self._sampler.draw(source, len(out)))
        else:
            with randomness.using(source):
                self._one_by_one(images, out)
        return before is None or randomness.same(before, np.random.get_state())

    def _all_at_once(self, images: Any, out: np.ndarray, drawn: parameters.ParameterTable) -> None:
        generator = self.generator
        work = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        for group in transforms.transform_many(generator, images, work, drawn):
            if not self._own_standardize:
                transforms.standardize_each(generator.standardize, group)
            elif (result := transforms.normalise(generator, group, (1, 2, 3))) is not group:
                group[...] = result
        if work is not out:
            out[...] = work

    def _one_by_one(self, images: Any, out: np.ndarray) -> None:
        generator = self.generator
        for at, stored in enumerate(images):
            if self._batched:
                # The same arithmetic as a whole batch gets, so that workers change no bit.
                self._all_at_once(
                    images[at : at + 1], out[at : at + 1], self._sampler.draw(randomness.current(), 1)
                )
            else:
                image = stored.astype(self._work_dtype)
                image = generator.apply_transform(image, generator.get_random_transform(image.shape))
                out[at] = generator.standardize(image)

    def __call__(self, images: np.ndarray, out: np.ndarray, start: State) -> tuple[np.ndarray, State]:
        """What a worker process runs."""
        source = randomness.scratch()
        source.set_state(start)
        self.render(images, out, source)
        return out, source.get_state()
