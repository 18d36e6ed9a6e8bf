"""Creates sort and scatter stages, which `compute` cannot express."""

from texpr.analysis.bounds_checking import add_bounds_check
from texpr.ir.dtypes import INT64
from texpr.ir.expr import Node, Var, create_axis, create_conjunction, create_select
from texpr.ir.stage import Precondition, Scatter, Sort
from texpr.lang.tensor import Tensor, create_output_buffers, finalize_stage


def _create_slice_axes(x: Tensor, dim: int, slice_extent: Node) -> tuple[tuple[Var, ...], Var, list[Node]]:
    """Return the output axes, the variable that iterates over a 1-D slice along `dim`, and the indices of a term."""
    axes = tuple(create_axis(f"i{axis_index}", extent) for axis_index, extent in enumerate(x.buffer.shape))
    slice_axis = create_axis("k", slice_extent, "reduce")
    return axes, slice_axis, [slice_axis if axis_index == dim else var for axis_index, var in enumerate(axes)]


def create_sort(x: Tensor, dim: int, descending: bool, fields: tuple[str, ...], name: str) -> tuple[Tensor, ...]:
    """Return a stable sort of `x` along `dim`, with one tensor for each of `fields`: "values" or "indices"."""
    axes, slice_axis, term_indices = _create_slice_axes(x, dim, x.buffer.shape[dim])
    outputs = create_output_buffers(name, axes, [INT64 if field == "indices" else x.buffer.dtype for field in fields])
    body = (x.buffer[term_indices],)
    stage = Sort(
        name=name,
        outputs=outputs,
        axes=axes,
        body=body,
        dim=dim,
        slice_axis=slice_axis,
        descending=descending,
        fields=fields,
    )
    return finalize_stage(stage, [slice_axis])


def create_scatter(x: Tensor, indices: Tensor, updates: Tensor, dim: int, accumulate: bool, name: str) -> Tensor:
    """Return `x` with `updates` scattered to `indices` along `dim`. A negative index is relative to the end."""
    axes, slice_axis, term_indices = _create_slice_axes(x, dim, indices.buffer.shape[dim])
    slice_extent, dtype = x.buffer.shape[dim], x.buffer.dtype
    is_active = create_conjunction(index < extent for index, extent in zip(term_indices, indices.buffer.shape))
    target_index = indices.buffer[term_indices].cast(INT64)
    if indices.buffer.dtype.kind == "int":
        target_index = create_select(
            (target_index < 0) & (target_index >= -slice_extent), target_index + slice_extent, target_index
        )
    target_index = add_bounds_check(target_index, target_index, slice_extent, f"{name} writes axis {dim} of {x.name}")
    update = updates.buffer[term_indices].cast(dtype).cast(dtype.arithmetic_dtype)
    body = (x.buffer[axes], is_active, create_select(is_active, target_index, 0), create_select(is_active, update, 0))
    message = f"{name} needs {indices} and {updates} of one shape, no larger than {x} except along axis {dim}"
    is_compatible = create_conjunction(
        index_extent.eq(update_extent)
        if axis_index == dim
        else index_extent.eq(update_extent) & (index_extent <= extent)
        for axis_index, (index_extent, update_extent, extent) in enumerate(
            zip(indices.buffer.shape, updates.buffer.shape, x.buffer.shape)
        )
    )
    stage = Scatter(
        name=name,
        outputs=create_output_buffers(name, axes, [dtype]),
        axes=axes,
        body=body,
        preconditions=(Precondition(is_compatible, message),),
        dim=dim,
        slice_axis=slice_axis,
        accumulate=accumulate,
    )
    return finalize_stage(stage, [slice_axis])[0]
