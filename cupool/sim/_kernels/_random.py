"""Random numbers, by NumPy. A seed gives the same numbers on every run, but not those that a GPU gives."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_int, c_uint32, c_uint64
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from cupool.sim import _cupy_runtime
from cupool.sim._errors import NotSimulatedError
from cupool.sim._kernels._work import Operand, queue

_Draw = Callable[..., Any]  # takes a generator, the distribution's parameters, and `size`

# ---- cuRAND, which is behind cupy.random's functions and RandomState

_CURAND: dict[str, tuple[str, _Draw]] = {
    "generate": ("u4", lambda source, size: source.integers(2**32, size=size)),
    "generateUniform": ("f4", lambda source, size: 1 - source.random(size, "f4")),
    "generateUniformDouble": ("f8", lambda source, size: 1 - source.random(size)),
    "generateNormal": ("f4", lambda source, mean, scale, size: mean + scale * source.standard_normal(size)),
    "generateLogNormal": ("f4", lambda source, mean, scale, size: np.exp(mean + scale * source.standard_normal(size))),
}
_CURAND |= {f"{name}Double": ("f8", _CURAND[name][1]) for name in ("generateNormal", "generateLogNormal")}

_handles = itertools.count(1)
_seeds: dict[int, np.random.SeedSequence] = {}

# ---- The kernels of cupy.random.Generator, which are compiled into CuPy

# The type of the result, the types of the arrays of parameters, and how to draw.
_DISTRIBUTIONS: dict[str, tuple[str, tuple[str, ...], _Draw]] = {
    "raw": ("u4", (), _CURAND["generate"][1]),
    "random_uniform": ("f8", (), Generator.random),
    "random_uniform_float": ("f4", (), partial(Generator.random, dtype="f4")),
    "standard_normal": ("f8", (), Generator.standard_normal),
    "standard_normal_float": ("f4", (), Generator.standard_normal),
    "exponential": ("f8", (), Generator.standard_exponential),
    "standard_gamma": ("f8", ("f8",), Generator.standard_gamma),
    "beta": ("f8", ("f8", "f8"), Generator.beta),
    "geometric": ("i8", ("f8",), Generator.geometric),
    "logseries": ("i8", ("f8",), Generator.logseries),
    "poisson": ("i8", ("f8",), Generator.poisson),
    "binomial": ("i8", ("i8", "f8"), Generator.binomial),
    "hypergeometric": ("i8", ("i8", "i8", "i8"), Generator.hypergeometric),
}
_COMMON = (c_int, *[c_uint64] * 5)  # the kind of generator, its state and that state's size, out, size, stream
_callbacks: dict[str, Any] = {}


def serve(library: ctypes.CDLL) -> None:
    curand = cupy.cuda.curand
    for name, (dtype, draw) in _CURAND.items():
        setattr(curand, name, partial(_generate, dtype, draw))
    curand.createGenerator = _create
    curand.destroyGenerator = _seeds.pop
    curand.setPseudoRandomGeneratorSeed = _seed
    curand.setGeneratorOffset = _set_offset
    curand.generateLongLong = curand.generatePoisson = _refuse

    _callbacks["init_curand_generator"] = ctypes.CFUNCTYPE(None, c_int, *[c_uint64] * 4)(_initialise)
    for name, dtype, bound in (("interval_32", "u4", c_uint32), ("interval_64", "u8", c_uint64)):
        _callbacks[name] = ctypes.CFUNCTYPE(None, *_COMMON, bound)(partial(_integers, dtype))
    for name, (dtype, types, draw) in _DISTRIBUTIONS.items():
        signature = ctypes.CFUNCTYPE(None, *_COMMON, *[c_uint64] * len(types))
        _callbacks[name] = signature(partial(_sample, dtype, types, draw))
    mangled = {f"_Z{len(name)}{name}i": callback for name, callback in _callbacks.items()}
    prefixes = tuple(name.encode() for name in mangled)
    for symbol, address, size in _cupy_runtime.functions_in("cupy.random._generator_api", prefixes):
        for prefix, callback in mangled.items():
            if symbol.startswith(prefix) and "." not in symbol:  # a dot marks a piece that the compiler split off
                _cupy_runtime.jump(library, symbol, address, size, callback)


def _create(_kind: int) -> int:
    handle = next(_handles)
    _seed(handle, 0)
    return handle


def _seed(handle: int, seed: int) -> None:
    _seeds[handle] = np.random.SeedSequence(int(seed))


def _set_offset(handle: int, offset: int) -> None:
    if offset:
        _refuse()
    _seeds[handle] = np.random.SeedSequence(_seeds[handle].entropy)


def _refuse(*_: object) -> None:
    raise NotSimulatedError("this use of cuRAND")


def _generate(dtype: str, draw: _Draw, handle: int, out: int, size: int, *parameters: float) -> None:
    """Each call has a generator of its own, so its numbers do not depend on the order in which streams run."""
    source = np.random.default_rng(_seeds[handle].spawn(1)[0])
    numbers = [float(parameter) for parameter in parameters]
    queue(lambda: Operand(out, dtype, (size,)).write(draw(source, *numbers, size=size)))


def _initialise(kind: int, state: int, seed: int, _size: int, _stream: int) -> None:
    """As on a GPU, the state is in device memory. Here it is the kind, the seed, and a count of the calls."""
    queue(lambda: Operand(state, "u8", (3,)).write([kind, seed, 0]))


def _sample(dtype: str, types: tuple[str, ...], draw: _Draw, *arguments: int) -> None:
    _kind, state, _state_size, out, size, _stream, *arrays = arguments

    def job() -> None:
        counters = Operand(state, "u8", (3,))
        kind, seed, calls = counters.read().tolist()
        counters.write([kind, seed, calls + 1])
        parameters = map(_parameter, arrays, types)
        Operand(out, dtype, (size,)).write(draw(np.random.default_rng([kind, seed, calls]), *parameters, size=size))

    queue(job)


def _integers(dtype: str, *arguments: int) -> None:
    *common, highest = arguments
    _sample(dtype, (), partial(Generator.integers, low=0, high=highest, dtype=dtype, endpoint=True), *common)


def _parameter(description: int, dtype: str) -> NDArray[Any]:
    """CuPy describes an array in device memory by its address, rank, shape, and strides in bytes."""
    address, rank = Operand(description, "i8", (2,)).read().tolist()
    shape, strides = Operand(description + 16, "i8", (2, rank)).read()
    steps = strides // np.dtype(dtype).itemsize
    return Operand(address, dtype, tuple(shape.tolist()), tuple(steps.tolist())).read().ravel()
