"""The error for bad data."""


class DataError(ValueError):
    """A file is not what it should be. The message names the file, the cause and the way out.

    >>> try:
    ...     kbd.open_array("missing.npy")
    ... except kbd.DataError as error:
    ...     print(error)
    """
