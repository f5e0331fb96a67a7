"""The generator's three ways to make a flow. The flows import Keras, so each is imported on use."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_bigdata.image.array_flow import NumpyArrayIterator
    from keras_bigdata.image.dataframe_flow import DataFrameIterator
    from keras_bigdata.image.directory_flow import DirectoryIterator

_RETIRED = {
    "has_ext": "give each file's whole name",
    "sort": "with shuffle=False the rows keep their order",
    "drop_duplicates": "call the dataframe's own drop_duplicates()",
}
_FURTHER = (
    "keep_aspect_ratio",
    "workers",
    "use_multiprocessing",
    "max_queue_size",
    "memory",
    "skip_unreadable",
)


class FlowMethods:
    data_format: str
    dtype: Any

    def flow(
        self,
        x: Any,
        y: Any = None,
        batch_size: int = 32,
        shuffle: bool = True,
        sample_weight: Any = None,
        seed: int | None = None,
        save_to_dir: Any = None,
        save_prefix: str = "",
        save_format: str = "png",
        ignore_class_split: bool = False,
        subset: str | None = None,
        **options: Any,
    ) -> "NumpyArrayIterator":
        """Batches from an array, a memmap, an h5py dataset or a DiskArray of rank 4.

        `x` may also be (images, other inputs). `options` are `workers`, `use_multiprocessing`,
        `max_queue_size` and `memory`.

        >>> images, labels = next(generator.flow(x, y, batch_size=64, seed=1))
        """
        from keras_bigdata.image.array_flow import NumpyArrayIterator

        return NumpyArrayIterator(
            x,
            y,
            self,
            sample_weight=sample_weight,
            ignore_class_split=ignore_class_split,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            save_to_dir=save_to_dir,
            save_prefix=save_prefix,
            save_format=save_format,
            subset=subset,
            data_format=self.data_format,
            dtype=self.dtype,
            **options,
        )

    def flow_from_directory(
        self,
        directory: Any,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        classes: Sequence[str] | None = None,
        class_mode: str | None = "categorical",
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
        save_to_dir: Any = None,
        save_prefix: str = "",
        save_format: str = "png",
        follow_links: bool = False,
        subset: str | None = None,
        interpolation: str = "nearest",
        keep_aspect_ratio: bool = False,
        **options: Any,
    ) -> "DirectoryIterator":
        """Batches from a folder that has one subfolder for each class.

        `options` are `workers`, `use_multiprocessing`, `max_queue_size`, `memory` and `skip_unreadable`.

        >>> train = generator.flow_from_directory("photos/", target_size=(224, 224), workers=4)
        """
        from keras_bigdata.image.directory_flow import DirectoryIterator

        return DirectoryIterator(
            directory,
            self,
            target_size=target_size,
            color_mode=color_mode,
            classes=classes,
            class_mode=class_mode,
            follow_links=follow_links,
            interpolation=interpolation,
            keep_aspect_ratio=keep_aspect_ratio,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            save_to_dir=save_to_dir,
            save_prefix=save_prefix,
            save_format=save_format,
            subset=subset,
            data_format=self.data_format,
            dtype=self.dtype,
            **options,
        )

    def flow_from_dataframe(
        self,
        dataframe: Any,
        directory: Any = None,
        x_col: Any = "filename",
        y_col: Any = "class",
        weight_col: Any = None,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        classes: Sequence[str] | None = None,
        class_mode: str | None = "categorical",
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int | None = None,
        save_to_dir: Any = None,
        save_prefix: str = "",
        save_format: str = "png",
        subset: str | None = None,
        interpolation: str = "nearest",
        validate_filenames: bool = True,
        **kwargs: Any,
    ) -> "DataFrameIterator":
        """Batches from the files and labels that the columns of a pandas DataFrame name.

        It also takes `keep_aspect_ratio`, `workers`, `use_multiprocessing`, `max_queue_size`, `memory` and
        `skip_unreadable`. As in the original, other keywords are ignored.

        >>> train = generator.flow_from_dataframe(table, "photos/", x_col="file", y_col="breed")
        """
        from keras_bigdata.image.dataframe_flow import DataFrameIterator

        for name, advice in _RETIRED.items():
            if name in kwargs:
                warnings.warn(f"{name} is deprecated and does nothing: {advice}.", DeprecationWarning, 2)
        if class_mode == "other":
            warnings.warn("class_mode='other' is deprecated: its name is now 'raw'.", DeprecationWarning, 2)
            class_mode = "raw"
        options = {name: kwargs[name] for name in _FURTHER if name in kwargs}
        return DataFrameIterator(
            dataframe,
            directory,
            self,
            x_col=x_col,
            y_col=y_col,
            weight_col=weight_col,
            target_size=target_size,
            color_mode=color_mode,
            classes=classes,
            class_mode=class_mode,
            interpolation=interpolation,
            validate_filenames=validate_filenames,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            save_to_dir=save_to_dir,
            save_prefix=save_prefix,
            save_format=save_format,
            subset=subset,
            data_format=self.data_format,
            dtype=self.dtype,
            **options,
        )
