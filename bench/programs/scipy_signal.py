"""cupyx.scipy.signal: resampling, filtering and spectra of recordings, with a stream to upload and one to work."""

import cupy as cp
import numpy as np
from cupyx.scipy import signal
from scipy.signal import firwin

upload, work = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
lengths = 48_000 * np.random.default_rng(0).integers(8, 40, 24)


def fetch(length):
    with upload:
        return cp.asarray(np.zeros((32, length), "int16")), upload.record()


with work:
    taps = cp.asarray(firwin(255, 0.2), dtype="f")
    coming = fetch(lengths[0])
    for length in lengths[1:]:
        (channels, arrived), coming = coming, fetch(length)
        work.wait_event(arrived)
        x = signal.resample_poly(channels.astype("f"), 2, 3, axis=1)
        x = signal.fftconvolve(x, taps[None], mode="same", axes=1)
        envelope = cp.abs(signal.hilbert(x))
        power = signal.spectrogram(x, nperseg=1024, noverlap=512)[2]
        print(cp.median(power, axis=2).get().max(), float(envelope.max()))
