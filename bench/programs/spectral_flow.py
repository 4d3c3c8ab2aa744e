"""Plain CuPy: a Taylor-Green vortex in a periodic box, by the pseudo-spectral method with Runge-Kutta steps."""

import cupy as cp

SIDE, STEPS, VISCOSITY, TIME_STEP = 384, 12, 1 / 1600, 0.002
AXES = (1, 2, 3)

line = cp.fft.fftfreq(SIDE, 1 / SIDE).astype("f")
waves = cp.stack(cp.meshgrid(line, line, cp.abs(line[: SIDE // 2 + 1]), indexing="ij"))
squares = (waves * waves).sum(axis=0)
unaliased = (cp.abs(waves) < SIDE / 3).all(axis=0)


def to_space(spectrum):
    return cp.fft.irfftn(spectrum, (SIDE,) * 3, AXES)


def cross(a, b):
    return cp.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def rate_of_change(spectrum):
    velocity, vorticity = to_space(spectrum), to_space(1j * cross(waves, spectrum))
    force = cp.fft.rfftn(cross(velocity, vorticity), axes=AXES) * unaliased
    pressure = (waves * force).sum(axis=0) / cp.maximum(squares, 1)
    return force - waves * pressure - VISCOSITY * squares * spectrum


def vortex():
    x, y, z = cp.meshgrid(*[cp.linspace(0, 2 * cp.pi, SIDE, endpoint=False, dtype="f")] * 3, indexing="ij")
    return cp.stack([cp.sin(x) * cp.cos(y) * cp.cos(z), -cp.cos(x) * cp.sin(y) * cp.cos(z), cp.zeros_like(x)])


state = cp.fft.rfftn(vortex(), axes=AXES)
planes = []
for step in range(STEPS):
    k1 = rate_of_change(state)
    k2 = rate_of_change(state + TIME_STEP / 2 * k1)
    k3 = rate_of_change(state + TIME_STEP / 2 * k2)
    k4 = rate_of_change(state + TIME_STEP * k3)
    state = state + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    if step % 3 == 0:
        energy = 0.5 * (to_space(state) ** 2).sum(axis=0)
        planes.append(energy[SIDE // 4].copy())
        print(f"step {step}: mean energy {float(energy.mean()):.6f}")
