"""A random program: inputs, a chain or graph of operators, and the expected outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import texpr as tx
from tests.fuzzing.automatic.values import InapplicableError, Value, is_float, require_precondition

SMALL_EXTENTS = [1, 2, 3, 3, 3, 4, 5, 7, 7, 8]
MEDIUM_EXTENTS = [10, 12, 14, 16, 16, 17, 28, 30, 32, 49, 49, 56, 64, 64]
LARGE_EXTENTS = [100, 112, 128, 197, 197, 224, 256, 384, 512, 768, 768, 1000, 1000, 1024]
VERY_LARGE_EXTENTS = [3000, 4096, 10_000, 50_257, 100_000, 262_144]
_OVERSIZE_FACTOR, _OVERSIZE_PROBABILITY = 10, 0.05
"""With probability `_OVERSIZE_PROBABILITY`, a program's profile limits are multiplied by `_OVERSIZE_FACTOR`."""
_MAX_ATTEMPTS = 60


@dataclass(frozen=True)
class Profile:
    """The programs that a target supports, and the size at which it runs them in about a second."""

    operators: Mapping[Callable, int]  # `operators` maps each operator to its sampling weight.
    dtypes: Sequence[str]
    max_elements: int
    max_iterations: int  # `max_iterations` applies to each operator separately.
    symbolic_probability: float = 0
    is_linear: bool = False
    """Whether the target has no comparisons, and no math functions except tanh and sigmoid."""


class Program:
    def __init__(self, rng, profile):
        limit_factor = _OVERSIZE_FACTOR if rng.random() < _OVERSIZE_PROBABILITY else 1
        self.rng = rng
        self.profile = replace(
            profile,
            max_elements=limit_factor * profile.max_elements,
            max_iterations=limit_factor * profile.max_iterations,
        )
        self.numpy_rng = np.random.default_rng(rng.getrandbits(32))
        self.dtype = rng.choice(profile.dtypes)
        self.is_symbolic = rng.random() < profile.symbolic_probability
        self.has_integral_data, self.has_nan = rng.random() < 0.6, rng.random() < 0.1
        self.arrays, self.symbolic_extents = {}, {}
        self.values = [self.create_input(self._generate_shape())]
        self.operator_names = []
        operator_count = rng.choice([1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6])
        for _ in range(_MAX_ATTEMPTS):
            if len(self.operator_names) < operator_count:
                self._append_operator()
        extra_outputs = rng.choices(self.values[1:], k=rng.choice([0, 0, 0, 0, 0, 1, 2]))
        self.outputs = list(dict.fromkeys([self.values[-1], *extra_outputs]))

    def __str__(self):
        inputs = ", ".join(f"{tensor} as {array.shape}" for tensor, array in self.arrays.items())
        operator_lines = [f"{name} -> {value.tensor}" for name, value in zip(self.operator_names, self.values[1:])]
        return "\n  ".join([inputs, *operator_lines])

    def _append_operator(self):
        rng, operators = self.rng, self.profile.operators
        (operator,) = rng.choices(list(operators), list(operators.values()))
        operand = self.values[-1] if rng.random() < 0.85 else rng.choice(self.values)
        previous_arrays = dict(self.arrays)
        try:
            with np.errstate(all="ignore"):
                result = operator(self, operand)
            require_precondition(result.expected.size <= 2 * self.profile.max_elements)
            require_precondition(not self.profile.is_linear or result.dtype.name in self.profile.dtypes)
        except InapplicableError:
            self.arrays = previous_arrays
        else:
            self.values.append(result)
            self.operator_names.append(operator.__name__)

    def _generate_shape(self):
        rng = self.rng
        rank = rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5])
        # Most scheduling rules apply only to large tensors.
        min_elements = self.profile.max_elements // 40 if rank > 1 and rng.random() < 0.6 else 1
        while True:
            shape = [self.choose_extent() for _ in range(rank)]
            if rank > 2 and rng.random() < 0.7:
                shape[0] = rng.choice(SMALL_EXTENTS)  # Axis 0 is the batch axis.
            if rank < 3 and rng.random() < 0.25:
                shape[rng.randrange(rank)] = rng.choice(VERY_LARGE_EXTENTS)
            if min_elements <= math.prod(shape) <= self.profile.max_elements:
                return shape

    def choose_extent(self):
        return self.rng.choice(self.rng.choice([SMALL_EXTENTS, MEDIUM_EXTENTS, LARGE_EXTENTS]))

    def choose_axis(self, value):
        require_precondition(value.ndim)
        return value.ndim - 1 if self.rng.random() < 0.3 else self.rng.randrange(value.ndim)

    def require_iteration_limit(self, *loop_extents):
        require_precondition(math.prod(loop_extents) <= self.profile.max_iterations)

    def generate_data(self, shape, dtype):
        if dtype == "bool":
            return self.numpy_rng.random(shape) < 0.5
        if is_float(dtype) and not self.has_integral_data:
            data = self.numpy_rng.standard_normal(shape)
        else:
            max_magnitude = self.rng.choice([3, 3, 100]) if not is_float(dtype) else 3
            data = self.numpy_rng.integers(
                0 if dtype.startswith("u") else -max_magnitude, max_magnitude, shape, endpoint=True
            )
        if is_float(dtype) and self.has_nan and np.size(data) > 8:
            data = data.astype("float64")
            data.flat[self.numpy_rng.integers(data.size, size=2)] = np.nan
        return np.asarray(data).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def create_input(self, shape, dtype=None, may_be_constant=False):
        require_precondition(math.prod(shape) <= self.profile.max_elements)
        return self.wrap_array(self.generate_data(shape, dtype or self.dtype), may_be_constant)

    def create_operand(self, shape, first_operand):
        """Create an input or a constant of `shape`, usually with the dtype of `first_operand`."""
        has_random_dtype = self.rng.random() < 0.1 and not self.profile.is_linear
        return self.create_input(
            shape, self.rng.choice(self.profile.dtypes) if has_random_dtype else first_operand.dtype.name, True
        )

    def wrap_array(self, array, may_be_constant=False):
        shape = [self._get_symbolic_extent(extent) for extent in array.shape]
        if may_be_constant and all(isinstance(extent, int) for extent in shape) and self.rng.random() < 0.4:
            return Value(tx.constant(array), array.astype("float64"))
        tensor = tx.placeholder(shape, array.dtype, f"X{len(self.arrays)}")
        self.arrays[tensor] = array
        return Value(tensor, array.astype("float64"))

    def _get_symbolic_extent(self, extent):
        """Return the symbolic size that all axes with `extent` share, or `extent` if it is static.

        Only the first input introduces symbolic sizes, so that operand shapes are always compatible.
        """
        if self.is_symbolic and not self.arrays and extent not in self.symbolic_extents:
            is_symbolic_extent = extent > 1 and self.rng.random() < 0.6
            self.symbolic_extents[extent] = tx.size(f"n{extent}") if is_symbolic_extent else extent
        return self.symbolic_extents.get(extent, extent)
