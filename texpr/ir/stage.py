"""Stages: tensor definitions, independent of any schedule."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from texpr.ir.expr import Buffer, Node, Producer, Var, collect_loads
from texpr.ir.reduction import Reduction, ReductionItem
from texpr.ir.traversal import compute_topological_order


@dataclass(frozen=True)
class Precondition:
    """A condition on symbolic sizes that each call must satisfy."""

    cond: Node
    message: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(Producer):
    """`outputs[k][axes] = body[k]`. A body that reads an output makes this a recurrence."""

    name: str
    outputs: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    body: tuple[Node, ...]
    preconditions: tuple[Precondition, ...] = ()

    @cached_property
    def read_buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(load.buffer for load in collect_loads(self.body)))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.read_buffers if buffer not in self.outputs)

    @property
    def is_recurrence(self) -> bool:
        return len(self.inputs) < len(self.read_buffers)

    @property
    def has_dependent_elements(self) -> bool:
        """Whether the elements cannot be computed independently of each other."""
        return self.is_recurrence or isinstance(self, SliceStage)

    @property
    def is_pure_definition(self) -> bool:
        """Whether the stage's only loops are its spatial axes, which may run in any order."""
        return not (self.reduction or self.has_dependent_elements)

    @cached_property
    def reduction(self) -> Reduction | None:
        """The reduction that forms the entire body, ignoring casts. Its axes are loops of the stage."""
        reduce_nodes = set()
        for value in self.body:
            while value.op == "cast":
                value = value.args[0]
            reduce_nodes.add(value.reduce_node if isinstance(value, ReductionItem) else None)
        if len(reduce_nodes) != 1 or (node := reduce_nodes.pop()) is None or self.is_recurrence:
            return None
        return None if isinstance(self, SliceStage) else Reduction.from_node(node)

    @property
    def loop_axes(self) -> tuple[Var, ...]:
        """The axes whose loops a schedule can transform."""
        return self.axes + (self.reduction.axes if self.reduction else ())


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceStage(Stage):
    """A stage that computes each 1-D slice along `dim` as a unit, from terms indexed by `slice_axis`."""

    dim: int
    slice_axis: Var

    @property
    def loop_axes(self) -> tuple[Var, ...]:
        return self.axes[: self.dim] + self.axes[self.dim + 1 :]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(SliceStage):
    """The leading elements of a stable sort of the keys `body[0]`.

    `fields` gives the content of each output: "values" or "indices". If a schedule has set `ranks`, the outputs hold
    the elements at those ranks instead.
    """

    descending: bool
    fields: tuple[str, ...]
    ranks: tuple[Node, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(SliceStage):
    """`body` is (initial value, mask, target index, update). Each slice is initialized, then updated in order."""

    accumulate: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(SliceStage):
    """A first-order recurrence along `dim`, which only a schedule creates.

    `body` is (first state, next state, *results). The next state is a function of `state` and of `slice_axis`, which
    has one iteration fewer than the slice has elements. Each result is a function of `state` at its own element.
    """

    state: Var


def collect_stages(outputs: Iterable[Buffer]) -> list[Stage]:
    """Return the stages that define `outputs` and their transitive producers, with producers first."""

    def get_defining_stages(buffers: Iterable[Buffer]) -> list[Stage]:
        return [buffer.data_source for buffer in buffers if isinstance(buffer.data_source, Stage)]

    return compute_topological_order(get_defining_stages(outputs), lambda stage: get_defining_stages(stage.inputs))
