"""Random programs that match DaVinci's tensor intrinsics, and schedules that tensorize them."""

import math

import texpr as tx
from tests.fuzzing.programs import Program
from texpr import ops

MATRIX_EXTENTS = [1, 3, 16, 17, 32, 37]


class DaVinciProgram(Program):
    def __init__(self, rng):
        self.intrinsic_matches = []  # Each match is a (tensor, instruction) pair.
        super().__init__(rng, allows_symbolic_sizes=False)

    def get_operators(self):
        tensorizable_operators = [
            self.define_matmul,
            self.define_matmul,
            self.define_conv,
            self.define_axis_sum,
            self.define_non_max_suppression,
            self.define_iou,
            self.define_dropout,
        ]
        return tensorizable_operators if self.rng.random() < 0.25 else [*super().get_operators(), self.define_centering]

    def define_centering(self, x):
        """Subtract a full reduction from `x`, so that the program reads a 0-d stage."""
        reduction_axes = [tx.reduce_axis(extent, f"k{dim}") for dim, extent in enumerate(x.shape)]
        reduction_result = self.define_reduction_stage(
            [], lambda: self.apply_random_reducer(x[tuple(reduction_axes)], reduction_axes, None)
        )
        return self.clip_value(x.astype("float32") - reduction_result)

    def register_match(self, tensor, instruction):
        self.intrinsic_matches.append((tensor, instruction))
        return self.clip_value(tensor.astype("float32"))

    def choose_operand_dtype(self):
        return self.dtype if self.dtype in ("int8", "float16") else self.rng.choice(["float16", "float16", "int8"])

    def define_matmul(self, x):
        rng, dtype = self.rng, self.choose_operand_dtype()
        a = x if x.ndim > 1 and x.dtype == dtype else self.create_input(rng.choices(MATRIX_EXTENTS, k=2), dtype)
        shape = [a.shape[-1], rng.choice(MATRIX_EXTENTS)]
        b = self.create_input(shape, dtype) if rng.random() < 0.5 else self.create_input(shape[::-1], dtype).T
        return self.register_match(ops.matmul(a, b), "mad")

    def define_conv(self, _):
        rng, dtype = self.rng, self.choose_operand_dtype()
        rank, channel_count = rng.choice([1, 2, 2]), rng.choice([1, 3, 3, 16, 17])
        x = self.create_input([rng.choice([1, 1, 2]), channel_count, *rng.choices([5, 6, 9], k=rank)], dtype)
        w = self.create_input([rng.choice([2, 2, 16, 19]), channel_count, *rng.choices([1, 2, 3], k=rank)], dtype)
        y = ops.conv(x, w, None, rng.choice([1, 2]), rng.choice([0, 1]), rng.choice([1, 1, 2]))
        return self.register_match(y, "mad")[0]

    def define_axis_sum(self, x):
        x = x if x.ndim > 1 else x[:, None]
        return self.register_match(ops.sum(x.astype("float32"), self.rng.randrange(x.ndim)), "atomic_add")

    def define_non_max_suppression(self, _):
        box_count = self.rng.choice(MATRIX_EXTENTS)
        overlap_matrix, i = self.create_input([box_count, box_count]), tx.reduce_axis(box_count, "i")
        suppression_flags = tx.recurrence(
            [box_count], lambda state, j: tx.any((overlap_matrix[j, i] > 3) & ~state[i], i, where=i < j), "bool"
        )
        return self.register_match(suppression_flags, "rpn_cor")

    def define_iou(self, _):
        a, b = (self.create_input([self.rng.choice(MATRIX_EXTENTS), 4], "float16") for _ in range(2))
        for boxes in (self.arrays[a], self.arrays[b]):
            boxes[:, 2:] = boxes[:, :2] + abs(boxes[:, 2:])
        self.intrinsic_matches.append((iou_ratios := ops.iou(a, b), "viou"))
        return self.clip_value(tx.floor(iou_ratios * 8))

    def define_dropout(self, x):
        mask = self.create_input([-(-math.prod(x.shape) // 8)], "uint8")
        self.arrays[mask] *= 59
        return self.register_match(ops.dropout(x, mask), "set_cmpmask")


def tensorize_matched_stages(rng, schedule, program, try_primitive):
    """Tensorize a random subset of the stages in `program.intrinsic_matches`.

    `try_primitive(stage, primitive, *args, **options)` applies a primitive, and returns None if it is rejected.
    """
    written_buffers = set(schedule.graph.writers)
    for tensor, instruction in program.intrinsic_matches:
        if tensor.buffer in written_buffers and rng.random() < 0.9:
            stage = schedule[tensor]
            if instruction == "mad":
                _schedule_matmul(rng, try_primitive, schedule, stage)
            elif instruction == "atomic_add":
                _schedule_atomic_sum(rng, try_primitive, stage)
            else:
                try_primitive(stage, "tensorize", rng.choice(_get_axis_names(stage)), instruction)


def _get_axis_names(stage, is_reduction=None):
    return [axis.name for axis in stage.axes if is_reduction in (None, axis.is_reduction)]


def _tile_axes(rng, try_primitive, stage, axis_names):
    """Split a random subset of the axes in `axis_names`, and move the outer loops outermost."""
    for name in axis_names:
        if rng.random() < 0.6:
            try_primitive(stage, "split", name, rng.choice([16, 16, 32, 48, 5]))
    try_primitive(stage, "reorder", *sorted(_get_axis_names(stage), key=lambda name: not name.endswith(".outer")))


def _get_first_inner_axis(stage):
    return next(name for name in _get_axis_names(stage) if not name.endswith(".outer"))


def _schedule_atomic_sum(rng, try_primitive, stage):
    for name in _get_axis_names(stage, True)[:1]:
        try_primitive(stage, "split", name, rng.choice([1, 3, 8]))
        try_primitive(
            stage, "reorder", *sorted(_get_axis_names(stage), key=lambda other_name: other_name != f"{name}.outer")
        )
        try_primitive(stage, "tensorize", _get_axis_names(stage)[0], "atomic_add")


def _schedule_matmul(rng, try_primitive, schedule, stage):
    accumulator_stage, is_cached = stage, rng.random() < 0.6
    if is_cached:
        accumulator_stage = try_primitive(stage, "cache_write", "local")
    _tile_axes(rng, try_primitive, stage, _get_axis_names(stage, False)[-3:])
    try_primitive(stage, "parallel", _get_axis_names(stage)[0])
    if accumulator_stage is not None and accumulator_stage is not stage:
        try_primitive(stage, "vectorize", _get_first_inner_axis(stage))
        try_primitive(accumulator_stage, "compute_at", stage, rng.choice(_get_axis_names(stage)[:2]))
    accumulator_stage = accumulator_stage or stage
    _tile_axes(rng, try_primitive, accumulator_stage, _get_axis_names(accumulator_stage, True)[:1])
    try_primitive(accumulator_stage, "tensorize", _get_first_inner_axis(accumulator_stage), "mad")
    if is_cached and rng.random() < 0.8:
        try_primitive(accumulator_stage, "buffer", "l0c", double=rng.random() < 0.3)
    for buffer, innermost_scope in zip(accumulator_stage.stage_schedule.stage.inputs, rng.sample(["l0a", "l0b"], 2)):
        source_name = schedule.graph.writers.get(buffer, buffer.name)
        for scope in rng.choice([[], ["l1"], ["l1", innermost_scope], ["ub", "l1"], [innermost_scope]]):
            if (cache_stage := try_primitive(accumulator_stage, "cache_read", source_name, scope)) is not None:
                source_name, parent_stage = cache_stage.name, rng.choice([stage, accumulator_stage])
                try_primitive(cache_stage, "compute_at", parent_stage, rng.choice(_get_axis_names(parent_stage)[:2]))
                try_primitive(cache_stage, "buffer", scope, double=rng.random() < 0.4)
