"""What programs do with an array, tried on arrays in a lane of two chunks: on the device, on the host, and on both.

Each operation first runs on plain memory. Only if it works there does a failure count against the chunks.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy

from cupool import sim
from cupool.cli._doctor.checks import data, driver, kernels
from cupool.cli._doctor.checks.check import Check
from cupool.cli._doctor.checks.data import PAGE, expect_equal, expect_stored
from cupool.cli._doctor.checks.errors import InconclusiveError, RefutedError, UnavailableError, expect, first_line
from cupool.cli._doctor.checks.rig import Rig, new_stream
from cupool.cli._doctor.outcome import Feature

Operation = Callable[[Rig, int], None]  # on the SIZE bytes at an address

SIZE = 2 * PAGE
SIDE = 1024  # the words make a square
_MEMORY_TYPES = {0: "unregistered", 1: "host", 2: "device", 3: "managed"}
runtime = cupy.cuda.runtime


def copies(rig: Rig, address: int) -> None:
    """CuPy names the direction of a copy, and takes every array to be on the device."""
    array = data.as_array(address, (SIZE // 4,), "u4")
    words = data.pattern(SIZE)
    array.set(words)
    runtime.deviceSynchronize()
    expect_stored(address, words, "set()")
    words = data.scramble(address, SIZE)
    expect_equal(array.get(), words, "get()")

    # From here on, the ends of each copy are not aligned.
    stream, plain, pinned = new_stream(), rig.plain(SIZE), rig.pinned(SIZE).ctypes.data
    inner = slice(3, -5)

    def copy(target: int, source: int, kind: int, what: str) -> None:
        wanted = data.scramble(target, SIZE)
        wanted[inner] = data.scramble(source, SIZE)[inner]
        runtime.memcpyAsync(target + 12, source + 12, wanted[inner].nbytes, kind, stream.ptr)
        stream.synchronize()
        expect_stored(target, wanted, what)

    copy(address, pinned, runtime.memcpyHostToDevice, "a copy from pinned memory")
    copy(pinned, address, runtime.memcpyDeviceToHost, "a copy to pinned memory")
    for kind in (runtime.memcpyDeviceToDevice, runtime.memcpyDefault):
        copy(address, plain, kind, "a copy from plain device memory")
        copy(plain, address, kind, "a copy to plain device memory")

    words = data.scramble(address, SIZE)
    words[inner] = 0x07070707
    runtime.memsetAsync(address + 12, 7, words[inner].nbytes, stream.ptr)
    stream.synchronize()
    expect_stored(address, words, "a memset")


def copies_2d(rig: Rig, address: int) -> None:
    pitch, width = 3000, 2900  # in words, and such that the end of the first chunk falls within a row
    height = SIZE // 4 // pitch
    stream, plain, pinned = new_stream(), rig.plain(SIZE), rig.pinned(SIZE).ctypes.data

    def rows(words: data.Words) -> data.Words:
        return words[: height * pitch].reshape(height, pitch)[:, :width]

    def copy(target: int, source: int, kind: int, what: str) -> None:
        wanted = data.scramble(target, SIZE)
        rows(wanted)[:] = rows(data.scramble(source, SIZE))
        runtime.memcpy2DAsync(target, 4 * pitch, source, 4 * pitch, 4 * width, height, kind, stream.ptr)
        stream.synchronize()
        expect_stored(target, wanted, what)

    copy(address, pinned, runtime.memcpyHostToDevice, "a 2D copy from the host")
    copy(pinned, address, runtime.memcpyDeviceToHost, "a 2D copy to the host")
    copy(address, plain, runtime.memcpyDeviceToDevice, "a 2D copy from plain device memory")
    copy(plain, address, runtime.memcpyDeviceToDevice, "a 2D copy to plain device memory")


def kernel(rig: Rig, address: int) -> None:
    """The stall shows up a copy that the CPU makes at once, without waiting for the stream."""
    kernels.require_results()
    words = data.scramble(address, SIZE)
    with new_stream() as stream:
        rig.stall(stream)
        kernels.add(address, SIZE, 3)
        found = data.as_array(address, words.shape, "u4").get()
    expect_equal(found, words + 3, "get() after a kernel")


def atomics(rig: Rig, address: int) -> None:
    kernels.require_results()
    blocks, threads = 512, 64
    spacing = SIZE // 4 // threads
    words = data.scramble(address, SIZE)
    kernels.kernel("tally")((blocks,), (threads,), (numpy.uint64(address), numpy.uint64(spacing)))
    runtime.deviceSynchronize()
    words[::spacing] += blocks
    expect_stored(address, words, "atomic additions")


def pointer_queries(rig: Rig, address: int) -> None:
    """A library that is handed an array asks the driver where it is, and then acts on the answer."""
    words = data.scramble(address, SIZE)
    answers = {}
    for offset in (0, PAGE):
        memory_type = _MEMORY_TYPES.get(runtime.pointerGetAttributes(address + offset).type, "unknown")
        expect(memory_type in ("host", "device"), f"the driver calls the memory {memory_type}")
        device = cupy.cuda.UnownedMemory(address + offset, PAGE, None).device_id
        expect(device == 0, f"CuPy takes the memory to be on device {device}")
        answers[offset] = memory_type
    if "host" in answers.values():
        rig.note("libraries are told that it is host memory", True)
    for offset, memory_type in answers.items():
        if memory_type != "host" or sim.enabled():  # the CPU cannot read the simulator's addresses
            continue
        found = numpy.frombuffer(ctypes.string_at(address + offset, PAGE), numpy.uint32)
        expect_equal(found, words[offset // 4 :][: found.size], "a read by the CPU")


def textures(rig: Rig, address: int) -> None:
    texture = cupy.cuda.texture
    array, plain = data.as_array(address, (SIDE, SIDE), "u4"), rig.plain(SIZE)
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindUnsigned)
    clamped = (runtime.cudaAddressModeClamp,) * 2
    sampling = texture.TextureDescriptor(clamped, runtime.cudaFilterModePoint, runtime.cudaReadModeElementType)
    layouts: dict[str, tuple[int, dict[str, int]]] = {
        "linear": (runtime.cudaResourceTypeLinear, {"sizeInBytes": SIZE}),
        "pitched": (runtime.cudaResourceTypePitch2D, {"width": SIDE, "height": SIDE, "pitchInBytes": 4 * SIDE}),
    }
    for name, (resource_type, extent) in layouts.items():
        words = data.scramble(address, SIZE)
        resource = texture.ResourceDescriptor(resource_type, arr=array, chDesc=channel, **extent)
        bound = texture.TextureObject(resource, sampling)
        kernels.kernel(f"fetch_{name}")((SIDE,), (SIDE,), (bound, numpy.uint64(plain)))
        runtime.deviceSynchronize()
        expect_stored(plain, words, f"a {name} texture")

    # Most textures are CUDA arrays, which CuPy fills with a 3D copy.
    opaque = texture.CUDAarray(channel, SIDE, SIDE)
    words = data.scramble(address, SIZE)
    opaque.copy_from(array)
    runtime.deviceSynchronize()
    data.scramble(address, SIZE)
    opaque.copy_to(array)
    runtime.deviceSynchronize()
    expect_stored(address, words, "a copy to a CUDA array and back")


def _small_integers(*shape: int) -> Any:
    """Their products and sums are exact at any precision that cuBLAS may choose."""
    return (data.pattern(4 * int(numpy.prod(shape))) % 8).astype(numpy.float32).reshape(shape)


def fft(rig: Rig, address: int) -> None:
    """In place, so that cuFFT both reads and writes the memory."""
    from cupy.cuda import cufft

    kernels.require_results()
    length = 768  # the end of the first chunk falls within a signal
    batch = SIZE // 8 // length
    signals = _small_integers(batch, 2 * length).view(numpy.complex64)
    data.store(address, signals)
    array = data.as_array(address, signals.shape, "c8")
    plan = cufft.Plan1d(length, cufft.CUFFT_C2C, batch)
    plan.fft(array, array, cufft.CUFFT_FORWARD)
    runtime.deviceSynchronize()
    found = data.load(address, signals.nbytes).view(numpy.complex64).reshape(signals.shape)
    expect_equal(numpy.isclose(found, numpy.fft.fft(signals), rtol=1e-4, atol=0.05), True, "an FFT")


def matrix_product(rig: Rig, address: int) -> None:
    kernels.require_results()
    array = data.as_array(address, (SIDE, SIDE), "f4")
    tall, wide = _small_integers(SIDE, 16), _small_integers(16, SIDE)
    product = tall @ wide
    data.scramble(address, SIZE)
    cupy.dot(cupy.asarray(tall), cupy.asarray(wide), out=array)
    runtime.deviceSynchronize()
    expect_stored(address, product.view(numpy.uint32), "a product written there")
    square = _small_integers(SIDE, SIDE)
    data.store(address, square)
    expect_equal(cupy.dot(array, cupy.asarray(tall)).get(), square @ tall, "a product read from there")


def _in_lanes(operation: Operation, layouts: list[tuple[bool, bool]], rig: Rig) -> None:
    rig.chunks.span(*layouts[0])  # finds out whether there are such chunks
    plain = rig.plain(SIZE)
    try:
        operation(rig, plain)
    except (UnavailableError, sim.NotSimulatedError, MemoryError):
        raise
    except (RefutedError, driver.CallError, runtime.CUDARuntimeError) as error:
        raise InconclusiveError(f"it fails on ordinary GPU memory too: {first_line(error)}") from error
    except Exception as error:  # such as a library that is not installed
        raise UnavailableError(f"it does not run here: {type(error).__name__}: {first_line(error)}") from error
    rig.outcome.facts.clear()
    for on_host in layouts:
        lane, homes = rig.chunks.lane(*on_host)
        operation(rig, lane)
        for index, home in enumerate(homes):
            expect_stored(home, data.load(lane + index * PAGE, PAGE), "the same memory at its first address")


# Whether each of the two chunks is on the host. The driver may go by a range's first byte, so a seam has two layouts.
_PLACES = {
    "lane": (Feature.VMM, [(False, False)], "on memory that was joined from pieces"),
    "host": (
        Feature.HOST,
        [(True, True), (False, True), (True, False)],
        "on arrays that are partly or wholly on the host",
    ),
}


def _checks(titles: dict[Operation, str]) -> list[Check]:
    return [
        Check(
            f"{operation.__name__}_{place}",
            feature,
            f"{title} work {where}",
            ("cuMemMap", "cuMemSetAccess"),
            functools.partial(_in_lanes, operation, layouts),
        )
        for place, (feature, layouts, where) in _PLACES.items()
        for operation, title in titles.items()
    ]


CHECKS = _checks(
    {
        copies: "Copies",
        copies_2d: "2D copies",
        kernel: "Kernels",
        atomics: "Atomics",
        pointer_queries: "Pointer queries",
        textures: "Textures",
    }
)
LIBRARY_CHECKS = _checks({fft: "FFTs (cuFFT)", matrix_product: "Matrix products (cuBLAS)"})
