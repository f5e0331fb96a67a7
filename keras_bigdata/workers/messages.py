"""What passes between a process and its workers: functions, values with large arrays, and exceptions."""

import inspect
import io
import marshal
import pickle
import random
import sys
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import IO, Any

import cloudpickle
import numpy as np

# Smaller arrays fit in a pipe's buffer, and are cheaper to send than to share.
SHARED_FROM = 32 * 1024

# Whatever Python prints while it starts comes before this line.
GREETING = b"keras_bigdata worker\n"
# Set while cloudpickle is at work, which needs no help with functions.
_by_value = ContextVar("by_value", default=False)


def send(pipe: IO[bytes], message: object) -> None:
    body = pickle.dumps(message, 5)
    rest = memoryview(len(body).to_bytes(8, "little") + body)
    while rest:
        rest = rest[pipe.write(rest) :]


def receive(pipe: io.RawIOBase) -> bytearray:
    """The pickle of the next message. The two sides take turns, so a pipe never holds more than one."""
    data = bytearray()
    while len(data) < 8 or len(data) < 8 + int.from_bytes(data[:8], "little"):
        if not (part := pipe.read(1 << 16)):
            raise EOFError
        data += part
    del data[:8]
    return data


def _global_generator(library: str) -> object:
    function: Any = np.random.rand if library == "numpy" else random.random
    return function.__self__


def _importable(name: str) -> bool:
    """Whether a fresh interpreter with this one's path would find the module."""
    parent = name.rpartition(".")[0]
    if parent and not _importable(parent):
        return False
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    return any(finder.find_spec(name, path) for finder in sys.meta_path if hasattr(finder, "find_spec"))


class _FunctionPickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, 5)
        self.by_value: list[types.ModuleType] = []
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        for library in ("numpy", "random"):
            # `from random import random` binds the global generator: a copy would draw alike in every worker.
            if value is _global_generator(library):
                return _global_generator, (library,)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the file's name, which a traceback needs. The worker is this same Python.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type):
            self._copy_unless_importable(value.__module__)
        elif isinstance(value, types.ModuleType):
            self._copy_unless_importable(value.__name__)
        return super().reducer_override(value)

    def _copy_unless_importable(self, name: str) -> None:
        """Test runners and config loaders run files by path, under names that no worker could import."""
        if name in self._seen or name not in sys.modules:
            return
        self._seen.add(name)
        path = getattr(sys.modules[name], "__file__", None) or ""
        installed = "-packages" in path or name.partition(".")[0] in sys.stdlib_module_names
        if path.endswith(".py") and not installed and not _importable(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.by_value.append(sys.modules[name])


def dump_function(function: Callable[..., Any]) -> bytes:
    """Pickle a function with all that it refers to, lambdas and those of scripts and notebooks too."""
    file = io.BytesIO()
    pickler = _FunctionPickler(file)
    # A subclass's method leads back to its loader, whose functions need the rules here too.
    token = _by_value.set(True)
    try:
        pickler.dump(function)
    except Exception as error:
        raise TypeError(
            "use_multiprocessing=True sends your functions to other processes, but something that they "
            f"refer to cannot be pickled ({error}). Create that object inside the function, or use "
            "threads: use_multiprocessing=False."
        ) from error
    finally:
        _by_value.reset(token)
        for module in pickler.by_value:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _ByValue:
    """Plain pickle cannot carry a lambda or a notebook's function to another process."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        token = _by_value.set(True)
        try:
            return cloudpickle.loads, (cloudpickle.dumps(self._function),)
        finally:
            _by_value.reset(token)


def picklable(function: Any) -> Any:
    """What to put in an object's state in place of a user's function."""
    # A subclass's own method leads back to the loader, which only the running pickler knows of.
    return (
        function if function is None or inspect.ismethod(function) or _by_value.get() else _ByValue(function)
    )


class _ValuePickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, 5)
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not np.ndarray or value.nbytes < SHARED_FROM or value.dtype.hasobject:
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.arrays)
            self.arrays.append(value)
        return self._numbers[id(value)]


class _ValueUnpickler(pickle.Unpickler):
    arrays: list[np.ndarray]

    def persistent_load(self, number: int) -> np.ndarray:
        return self.arrays[number]


def take_apart(value: object) -> tuple[bytes, list[np.ndarray]]:
    """The pickle of a value without its large arrays, and those arrays."""
    file = io.BytesIO()
    pickler = _ValuePickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.arrays


def put_together(skeleton: bytes, arrays: list[np.ndarray]) -> Any:
    unpickler = _ValueUnpickler(io.BytesIO(skeleton))
    unpickler.arrays = arrays
    return unpickler.load()


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker; its text is the traceback there."""


def _without_init(kind: type[BaseException], args: tuple, attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _WithoutInit:
    """Pickles an exception whose constructor does not take its `args`, or whose attributes do not pickle."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple:
        return _without_init, self._parts


def dump_error(error: BaseException) -> tuple[bytes | None, str, str]:
    """The most faithful pickle that keeps the exception's type and message, its last line, its traceback."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    text = "".join(traceback.format_exception(error))
    kind = type(error)
    for form in (
        lambda: error,
        lambda: _WithoutInit(kind, error.args, vars(error)),
        lambda: _WithoutInit(kind, error.args, {}),
        lambda: _WithoutInit(kind, (str(error),), {}),
    ):
        with suppress(Exception):
            data = cloudpickle.dumps(form())
            if str(pickle.loads(data)) == str(error):
                return data, summary, text
    return None, summary, text


def load_error(data: bytes | None, summary: str, text: str) -> BaseException:
    error: BaseException = RuntimeError(summary)
    if data is not None:
        with suppress(Exception):
            error = pickle.loads(data)
    error.__cause__ = WorkerTraceback(f"in a worker process\n{text.rstrip()}")
    return error
