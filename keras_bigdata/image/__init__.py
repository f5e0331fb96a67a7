"""A drop-in for `tf_keras.preprocessing.image`: the same calls and numbers, on any backend.

>>> from keras_bigdata.image import ImageDataGenerator
>>> train = ImageDataGenerator(rotation_range=20).flow_from_directory("photos/", workers=4)
>>> model.fit(train, epochs=10)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from keras_bigdata.image.functions import (
    apply_affine_transform,
    apply_brightness_shift,
    apply_channel_shift,
    flip_axis,
    random_brightness,
    random_channel_shift,
    random_rotation,
    random_shear,
    random_shift,
    random_zoom,
    smart_resize,
)
from keras_bigdata.image.generator import ImageDataGenerator
from keras_bigdata.image.geometry import transform_matrix_offset_center
from keras_bigdata.image.pictures import (
    array_to_img,
    img_to_array,
    list_pictures,
    load_img,
    save_img,
    validate_filename,
)

if TYPE_CHECKING:
    from keras_bigdata.image.array_flow import NumpyArrayIterator
    from keras_bigdata.image.dataframe_flow import DataFrameIterator
    from keras_bigdata.image.directory_flow import DirectoryIterator
    from keras_bigdata.image.iterator import Iterator

__all__ = [
    "DataFrameIterator",
    "DirectoryIterator",
    "ImageDataGenerator",
    "Iterator",
    "NumpyArrayIterator",
    "apply_affine_transform",
    "apply_brightness_shift",
    "apply_channel_shift",
    "array_to_img",
    "flip_axis",
    "img_to_array",
    "list_pictures",
    "load_img",
    "random_brightness",
    "random_channel_shift",
    "random_rotation",
    "random_shear",
    "random_shift",
    "random_zoom",
    "save_img",
    "smart_resize",
    "transform_matrix_offset_center",
    "validate_filename",
]

# The iterators import Keras, which a worker process has no use for.
_ON_FIRST_USE = {
    "DataFrameIterator": "dataframe_flow",
    "DirectoryIterator": "directory_flow",
    "Iterator": "iterator",
    "NumpyArrayIterator": "array_flow",
}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
