"""What scripts/test-install runs in each fresh environment, which has only NumPy and NVRTC.

Its argument is a file that lists what the package should hold.
"""

import sys
from pathlib import Path

import numpy

import plait

package = Path(plait.__file__).parent
assert package.is_relative_to(sys.prefix), f"plait came from {package}"
missing = [name for name in Path(sys.argv[1]).read_text().split() if not (package / name).exists()]
assert not missing, f"the package lacks {missing}"

# A prompt, then one decode step, against the recurrence in float64.
tokens, heads, head_dim, dstate = 71, 4, 64, 128
random = numpy.random.default_rng(0)
x = random.standard_normal((tokens, heads, head_dim), "float32")
B, C = random.standard_normal((2, tokens, 1, dstate), "float32")
dt, A = random.random((tokens, heads), "float32"), -random.random(heads, "float32")

state = numpy.zeros((1, heads, head_dim, dstate), "float32")
prompt = plait.ssd_prefill(x[:-1], dt[:-1], A, B[:-1], C[:-1], final_states=state)
last_dt = numpy.broadcast_to(dt[-1:, :, None], x[-1:].shape)
every_A = numpy.broadcast_to(A[:, None, None], state.shape[1:])
step = (state, x[-1:], last_dt, every_A, B[-1:], C[-1:])
outputs = [*prompt, *plait.selective_state_update(*step)]

expected = numpy.zeros(state.shape[1:])
for token, y in enumerate(outputs):
    delta = dt[token, :, None, None].astype("float64")
    expected = expected * numpy.exp(every_A * delta) + delta * x[token, ..., None] * B[token]
    numpy.testing.assert_allclose(y, expected @ C[token, 0], atol=1e-5 * abs(y).max())
numpy.testing.assert_allclose(state[0], expected, atol=1e-5 * abs(expected).max())
print(f"{len(outputs)} tokens on the CPU match float64")

kernels = plait.precompile(plait.selective_state_update, *step, target="sm_90")
stored = list(Path.home().glob(".cache/plait/*/*.kernel"))
assert len(stored) == len(kernels) > 0, f"{len(kernels)} kernels left {stored}"
# The loader may know of a toolkit, whatever the environment says.
maps = Path("/proc/self/maps").read_text().splitlines()
compilers = {Path(line.split(maxsplit=5)[-1]) for line in maps if "libnvrtc" in line}
assert compilers and all(path.is_relative_to(sys.prefix) for path in compilers), compilers
print(f"{len(kernels)} kernels compiled for sm_90 by NVRTC's wheel")
