"""Random multi-stage programs on small integers, so that results are independent of the evaluation order."""

import numpy as np
import sympy

import texpr as tx

DTYPES = ["float32", "float32", "float32", "int32", "int32", "int64", "int8", "uint8", "float64", "float16"]
EXTENTS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 20, 33]

ALTERNATING_SUM_REDUCER = tx.reducer(lambda acc, x: x - acc, 0)
LAST_NONZERO_REDUCER = tx.reducer(lambda acc, x: tx.where(x != 0, x, acc), 0, associative=True)
SUM_AND_MAX_REDUCER = tx.reducer(
    lambda a, b: (a[0] + b[0], tx.maximum(a[1], b[1])), (0, -100), associative=True, commutative=True
)


class Program:
    def __init__(self, rng, allows_symbolic_sizes=True):
        self.rng = rng
        self.sizes = (
            {name: self.choose_static_extent() for name in "nm"}
            if allows_symbolic_sizes and rng.random() < 0.25
            else {}
        )
        self.dtype = rng.choice(DTYPES if allows_symbolic_sizes else DTYPES + ["float16"] * 6)
        self.arrays, self.long_row_extents = {}, [] if allows_symbolic_sizes else [16, 32, 70, 130, 300]
        self.tensors = [self.create_input() for _ in range(rng.choice([1, 1, 2]))]
        input_count = len(self.tensors)
        for _ in range(rng.randint(1, 4)):
            result = rng.choice(self.get_operators())(self.choose_operand())
            self.tensors += result if isinstance(result, tuple) else [result]
        self.outputs = self.tensors[-1:] + rng.choices(self.tensors[input_count:], k=rng.choice([0, 0, 0, 1, 1, 2]))

    def get_operators(self):
        common_operators = [
            self.define_pointwise_stage,
            self.define_stencil,
            self.define_stencil,
            self.define_data_movement,
            self.define_window,
            self.define_window,
            self.define_reduction,
        ]
        return [
            *common_operators,
            self.define_reduction,
            self.define_nested_reductions,
            self.define_recurrence,
            self.define_scan,
            self.define_product,
            self.define_sort,
            self.define_indirect_access,
            *[self.define_sibling_stages] * 2,
        ]

    def choose_static_extent(self):
        return 0 if self.rng.random() < 0.02 else self.rng.choice(EXTENTS)

    def choose_extent(self):
        if self.sizes and self.rng.random() < 0.6:
            return tx.size(self.rng.choice("nm"))
        return self.choose_static_extent()

    def create_input(self, shape=None, dtype=None):
        rng, dtype = self.rng, np.dtype(dtype or self.dtype)
        if shape is None:
            shape = [self.choose_extent() for _ in range(rng.choice([1, 2, 2, 2, 3]))]
            if self.long_row_extents and len(shape) < 3 and rng.random() < 0.4:
                shape[-1] = rng.choice(self.long_row_extents)
        size_values = {tx.size(name): value for name, value in self.sizes.items()}
        concrete_shape = [
            extent if isinstance(extent, int) else int(sympy.sympify(extent).subs(size_values)) for extent in shape
        ]
        numpy_rng = np.random.default_rng(rng.getrandbits(32))
        data = numpy_rng.integers(0 if dtype.kind == "u" else -4, 5, concrete_shape).astype(dtype)
        if dtype.kind == "f" and rng.random() < 0.25:
            data[numpy_rng.random(concrete_shape) < 0.03] = np.nan
        tensor = tx.placeholder(shape, dtype, f"X{len(self.arrays)}")
        self.arrays[tensor] = data
        return tensor

    def choose_operand(self):
        return self.tensors[-1] if self.rng.random() < 0.7 else self.rng.choice(self.tensors)

    def define_stage(self, shape, compute_element):
        return tx.compute(shape, compute_element, f"T{len(self.tensors)}")

    def clip_value(self, value):
        return tx.clip(value, 0 if self.dtype[0] == "u" else -9, 9).astype(self.dtype)

    def create_bounds_predicate(self, x, index):
        condition = index[0] * 0 == 0
        for i, extent in zip(index, x.shape):
            condition = condition & (i >= 0) & (i < extent)
        return condition

    def create_bounded_read(self, x, index):
        """Read `x` at an arbitrary `index`, which is either clamped or guarded by a bounds predicate."""
        if self.rng.random() < 0.25 and all(isinstance(extent, int) and extent for extent in x.shape):
            return x[tuple(tx.clip(i, 0, extent - 1) for i, extent in zip(index, x.shape))]
        return tx.where(self.create_bounds_predicate(x, index), x[tuple(index)], self.rng.choice([0, 1]))

    def generate_index(self, axes):
        rng = self.rng
        i, j = rng.choice(axes), rng.choice(axes)
        return rng.choice(
            [
                i,
                i,
                i,
                i + rng.randint(-2, 2),
                i * rng.randint(2, 5),
                i // rng.randint(2, 3),
                (i - 1) % rng.randint(2, 5),
                i + j,
                i - j,
                7 - i,
                i * 0 + 1,
                i * 3 + j,
                tx.abs(i - 3),
            ]
        )

    def generate_read(self, axes):
        x = self.choose_operand()
        return self.create_bounded_read(x, [self.generate_index(axes) for _ in x.shape])

    def define_pointwise_stage(self, x):
        def compute_element(*indices):
            other_operand = self.generate_read(indices) if self.rng.random() < 0.5 else indices[-1] % 3
            candidate_expressions = [
                x[indices] + other_operand,
                x[indices] * other_operand,
                tx.maximum(x[indices], other_operand),
                tx.where(x[indices] > 1, other_operand, x[indices]),
            ]
            return self.clip_value(self.rng.choice(candidate_expressions).astype("float32"))

        return self.define_stage(x.shape, compute_element)

    def define_stencil(self, x):
        def compute_element(*indices):
            tap_indices = [[i + self.rng.randint(-1, 1) for i in indices] for _ in range(self.rng.randint(1, 3))]
            return self.clip_value(sum(self.create_bounded_read(x, tap_index) for tap_index in tap_indices))

        return self.define_stage(x.shape, compute_element)

    def define_data_movement(self, x):
        variant_selector = self.rng.random()
        if variant_selector < 0.2:
            return x.T
        if variant_selector < 0.4:
            return x[tuple(self.rng.choice([slice(None), slice(None, None, -1), slice(1, None, 2)]) for _ in x.shape)]
        if variant_selector < 0.5:
            return tx.ops.reshape(x, [-1]) if all(isinstance(extent, int) and extent for extent in x.shape) else x[None]
        if variant_selector < 0.6:
            return tx.ops.concatenate([x, x], self.rng.randrange(x.ndim))
        return self.define_stage(
            [self.choose_extent() for _ in range(self.rng.randint(1, 3))], lambda *indices: self.generate_read(indices)
        )

    def apply_random_reducer(self, term, axes, predicate):
        reducer = self.rng.choice(
            [
                tx.sum,
                tx.sum,
                tx.sum,
                tx.max,
                tx.max,
                tx.min,
                tx.argmax,
                tx.argmin,
                tx.any,
                ALTERNATING_SUM_REDUCER,
                LAST_NONZERO_REDUCER,
                SUM_AND_MAX_REDUCER,
            ]
        )
        if reducer is SUM_AND_MAX_REDUCER:
            return reducer((term.astype("float32"), term.astype("float32")), axes, predicate)
        return reducer(term, axes, predicate)

    def define_reduction_stage(self, shape, compute_element):
        """Define a stage whose body is the reduction, usually followed by a stage that clips its result."""
        result = self.define_stage(shape, compute_element)
        components = result if isinstance(result, tuple) else (result,)
        if (
            self.rng.random() < 0.3
            and len(components) == 1
            and result.dtype == np.dtype(self.dtype)
            and self.dtype in ("int32", "int64")
        ):
            return result
        return tx.compute(
            shape,
            lambda *indices: self.clip_value(sum(component[indices].astype("float32") for component in components)),
            f"S{len(self.tensors)}",
        )

    def define_window(self, x):
        rng = self.rng
        dims = rng.sample(range(x.ndim), rng.randint(1, min(2, x.ndim)))
        reduction_axes = {dim: tx.reduce_axis(rng.choice([1, 2, 3, 3, 5, 6]), f"k{dim}") for dim in dims}
        strides = {dim: rng.choice([1, 1, 2, 3]) for dim in dims}

        def compute_element(*indices):
            index = [
                i * strides[dim] + reduction_axes[dim] * rng.choice([1, 1, 2]) - rng.randint(0, 2)
                if dim in reduction_axes
                else i
                for dim, i in enumerate(indices)
            ]
            return self.apply_random_reducer(
                x[tuple(index)], list(reduction_axes.values()), self.create_bounds_predicate(x, index)
            )

        return self.define_reduction_stage(
            [
                (extent + strides[dim] - 1) // strides[dim] if dim in reduction_axes else extent
                for dim, extent in enumerate(x.shape)
            ],
            compute_element,
        )

    def define_reduction(self, x):
        rng = self.rng
        dims = rng.sample(range(x.ndim), rng.randint(1, min(2, x.ndim)))
        reduction_axes = {dim: tx.reduce_axis(x.shape[dim], f"k{dim}") for dim in dims}
        shape = [extent for dim, extent in enumerate(x.shape) if dim not in reduction_axes]
        shape += [self.choose_extent()] * (not shape or (len(shape) < 3 and rng.random() < 0.3))

        def compute_element(*indices):
            spatial_indices, axes = iter(indices), list(reduction_axes.values())
            term = x[
                tuple(reduction_axes[dim] if dim in reduction_axes else next(spatial_indices) for dim in range(x.ndim))
            ]
            if rng.random() < 0.3:
                term = term * self.generate_read([*indices, *axes])
            reduction_axis_predicate = (axes[-1] < 2) & (sum(axes) != 2)
            return self.apply_random_reducer(
                term, axes, rng.choice([None, None, None, axes[0] <= indices[0], term > 0, reduction_axis_predicate])
            )

        return self.define_reduction_stage(shape, compute_element)

    def define_nested_reductions(self, x):
        """Define reductions nested in an expression, one of them under a predicate."""
        k = tx.reduce_axis(x.shape[-1], "k")

        def compute_element(*indices):
            row_maximum = tx.max(x[(*indices[:-1], k)], k, where=k < 20).astype("float32")
            row_sum = tx.sum(self.clip_value(x[(*indices[:-1], k)] - row_maximum), k)
            previous_row_sum = tx.where(indices[0] > 0, tx.sum(x[(indices[0] - 1, *indices[1:])] * (k % 2), k), 0)
            return self.clip_value(x[indices] + self.rng.choice([row_maximum, row_sum, row_sum + previous_row_sum]))

        return self.define_stage(x.shape, compute_element)

    def define_sibling_stages(self, x):
        a, b = self.define_stencil(x), self.define_pointwise_stage(x)
        return self.define_stage(
            x.shape,
            lambda *indices: self.clip_value(
                a[indices] + self.create_bounded_read(b, [i + self.rng.randint(0, 1) for i in indices])
            ),
        )

    def define_recurrence(self, x):
        rng = self.rng

        def compute_element(state, *indices):
            accumulator = x[indices].astype("float32")
            for _ in range(rng.randint(1, 2)):
                carried_dim = rng.randrange(x.ndim)
                dependence_distances = (
                    [0] * carried_dim
                    + [rng.choice([1, 1, 2])]
                    + [rng.choice([0, 0, 1, -1]) for _ in indices[carried_dim + 1 :]]
                )
                index = [i - distance for i, distance in zip(indices, dependence_distances)]
                accumulator = accumulator + tx.where(self.create_bounds_predicate(state, index), state[tuple(index)], 0)
            if rng.random() < 0.15:
                k = tx.reduce_axis(x.shape[-1], "k")
                accumulator = accumulator - tx.sum(state[(*indices[:-1], k)], k, where=k < indices[-1])
            return (accumulator % 7).astype(self.dtype)

        return tx.recurrence(x.shape, compute_element, self.dtype, f"R{len(self.tensors)}")

    def define_scan(self, x):
        dim = self.rng.randrange(x.ndim)
        compute_step = self.rng.choice(
            [tx.maximum, lambda a, b: a + b, lambda a, b: b - a, lambda a, b: tx.where(b > 1, b, a + b)]
        )

        def compute_element(state, *indices):
            previous_state = state[tuple(i - (axis == dim) for axis, i in enumerate(indices))]
            value = x[indices].astype("float32")
            return tx.where(indices[dim] > 0, compute_step(previous_state, value), value)

        states = tx.recurrence(x.shape, compute_element, "float32", f"R{len(self.tensors)}")
        return self.define_stage(x.shape, lambda *indices: self.clip_value(states[indices]))

    def define_product(self, x):
        """Define a symmetric sum of two factors, or a chain of three."""
        j, k = tx.reduce_axis(x.shape[-1], "j"), tx.reduce_axis(x.shape[0], "k")
        is_symmetric = self.rng.random() < 0.5

        def read_matrix(row, column):
            index = [row, *[0] * (x.ndim - 2), column] if x.ndim > 1 else [row + column]
            return tx.where(self.create_bounds_predicate(x, index), x[tuple(index)], 1).astype("float32")

        def compute_element(a, b):
            if is_symmetric:
                return tx.sum(read_matrix(a, j) * read_matrix(b, j), j)
            return tx.sum(read_matrix(a, j) * read_matrix(k, j) * read_matrix(k, b), [j, k])

        return self.define_reduction_stage([x.shape[0]] * 2, compute_element)

    def define_sort(self, x):
        rng, dim = self.rng, self.rng.randrange(x.ndim)
        result = rng.choice([tx.ops.sort, tx.ops.argsort])(x, dim, rng.random() < 0.5)
        result_slice = rng.choice(
            [None, None, slice(1), slice(3), slice(-1, None), slice(-2, None), slice(2, 4), slice(3, 4)]
        )
        if result_slice:
            result = result[(slice(None),) * dim + (result_slice,)]
        return result if result.dtype == np.dtype(self.dtype) else result.astype(self.dtype)

    def define_indirect_access(self, x):
        dim = self.rng.randrange(x.ndim)
        extent = x.shape[dim]
        if not isinstance(extent, int) or not extent:
            return self.define_stencil(x)
        indices = self.create_input(x.shape, self.rng.choice(["int32", "int64", "uint64"]))
        self.arrays[indices] %= extent
        if self.rng.random() < 0.4:
            return tx.ops.take_along_axis(x, indices, dim)
        return self.clip_value(
            self.rng.choice([tx.ops.scatter, tx.ops.scatter_add])(x, indices, self.define_stencil(x), dim)
        )
