"""Lets `load_model` find the package's classes after a plain `import keras_bigdata`, which loads no Keras."""

import sys
from importlib import import_module
from typing import Any


class _Deferred:
    """Holds the place of `GradientAccumulation` until that is imported and registers itself."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return import_module(f"{__package__}.accumulation").GradientAccumulation.from_config(config)


def _register(keras: Any) -> None:
    keras.utils.get_custom_objects().setdefault("keras_bigdata>GradientAccumulation", _Deferred)


class _AfterKeras:
    """An import finder that leaves the finding to the others, and registers once Keras has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "keras":
            return None
        later = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                # One loader may serve a whole archive.
                if module.__name__ == name:
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_keras() -> None:
    """Now if Keras is imported, or else when it is."""
    if sys.modules.get("keras") is None:
        sys.meta_path.insert(0, _AfterKeras())
    else:
        _register(import_module("keras"))
