"""The errors that cupool raises besides CuPy's and Python's own."""


class CupoolError(Exception):
    """The base of cupool's errors. The command line prints these without a traceback."""


class DriverError(CupoolError, RuntimeError):
    """The CUDA driver is missing, cannot be used in this process, or refused a call."""


class InputError(CupoolError, ValueError):
    """A file cannot be read. The message names the file, the line where there is one, and the cause."""
