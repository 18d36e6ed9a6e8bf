"""A max pool and an argmax written as a sort: defined, scheduled, checked against NumPy, and timed."""

import timeit

import numpy as np

import texpr as tx

rng = np.random.default_rng(0)


def check_and_time_functions(title, functions_by_name, expected):
    """Compare the result of each function in `functions_by_name` with `expected`, and print its best time."""
    print(f"\n{title}")
    for name, function in functions_by_name.items():
        np.testing.assert_array_equal(function(), expected)
        timer = timeit.Timer(function)
        call_count = max(int(0.05 / timer.timeit(1)), 1)
        print(f"  {name:28}{min(timer.repeat(3, call_count)) / call_count * 1e6:10.1f} µs, equal to NumPy")


# 1. Define a 3x3 max pool with stride 2. `where=` excludes the padding from the maximum.
X = tx.placeholder((1, 64, 112, 112), "float32", name="X")
kh, kw = tx.reduce_axis(3, "kh"), tx.reduce_axis(3, "kw")


def compute_window_max(n, c, h, w):
    y, x = 2 * h + kh - 1, 2 * w + kw - 1
    return tx.max(X[n, c, y, x], axis=[kh, kw], where=(y >= 0) & (x >= 0))


Y = tx.compute((1, 64, 56, 56), compute_window_max, name="Y")

# 2. Schedule it manually. Without a schedule, tx.build uses the automatic one.
s = tx.Schedule(Y)
wo, wi = s[Y].split("w", 8)
s[Y].reorder(wo, kh, kw, wi)
s[Y].vectorize(wi)
s[Y].parallel("c")
print(f"Loop nest of the manual schedule:\n\n{tx.lower(s)}")
print(f"\nAutomatic schedule:\n\n{tx.auto_schedule(Y).script()}", end="")

image = rng.standard_normal(X.shape, "float32")
image[0, 3, 50, 50] = np.nan


def compute_pool_with_numpy():
    padded_image = np.pad(image, [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=-np.inf)
    return np.maximum.reduce([padded_image[..., y : y + 111 : 2, x : x + 111 : 2] for y in range(3) for x in range(3)])


default_kernel, manual_kernel, automatic_kernel = (
    tx.build(schedule_or_output, [X]) for schedule_or_output in (tx.Schedule(Y), s, Y)
)
check_and_time_functions(
    "Max pool of 1x64x112x112",
    {
        "NumPy": compute_pool_with_numpy,
        "texpr, default schedule": lambda: default_kernel(image),
        "texpr, manual schedule": lambda: manual_kernel(image),
        "texpr, automatic schedule": lambda: automatic_kernel(image),
    },
    compute_pool_with_numpy(),
)

# 3. An argmax written as a sort. Only index 0 is read, so the sort compiles to one reduction.
L = tx.placeholder((32, 50257), name="L")
max_index = tx.ops.argsort(L, descending=True)[..., 0]
print(f"\nLoop nest of argsort(L, descending=True)[..., 0]:\n\n{tx.lower(max_index)}")
print(f"\nAutomatic schedule:\n\n{tx.auto_schedule(max_index).script()}", end="")

logits, argmax_kernel = rng.standard_normal(L.shape, "float32"), tx.build(max_index, [L])
check_and_time_functions(
    "Argmax of 32x50257",
    {
        "NumPy, by argsort": lambda: np.argsort(-logits)[:, 0],
        "NumPy, by argmax": lambda: logits.argmax(-1),
        "texpr, by argsort": lambda: argmax_kernel(logits),
    },
    logits.argmax(-1),
)

# 4. Run both operators on the DaVinci emulator, and list the vector instructions that they execute.
print("\nOn DaVinci, in float16")
for name, function, array in [
    ("max pool", lambda x: tx.ops.max_pool(x, (3, 3), 2, 1), image[:, :2]),
    ("argmax by argsort", lambda x: tx.ops.argsort(x, descending=True)[..., 0], logits[:16, :1024]),
]:
    array = array.astype("float16")
    kernel = tx.jit(function, target=tx.DaVinci(cores=2)).kernel(array)
    np.testing.assert_array_equal(kernel(array), tx.jit(function)(array))
    profile = kernel.profile(array)
    vector_instructions = ", ".join(sorted(opcode for opcode in profile.instructions if opcode.startswith("v")))
    print(f"  {name:28}{profile.cycles:10,} modelled cycles, using {vector_instructions}")
