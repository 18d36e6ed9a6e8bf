"""The interfaces through which a selection routine emits nested statements and expressions.

`selector` and `values` implement them and dispatch to the routines, so the routines must not import those modules.
"""

from collections.abc import Sequence
from typing import Protocol

from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.machine_ir import MachineIRBuilder
from texpr.codegen.davinci.storage import Storage
from texpr.ir.expr import TRUE, Load, Node, Var
from texpr.ir.statements import Allocate


class EvaluationContext(Protocol):
    """Evaluates expressions of flat buffers over an iteration domain, with `lane` as the vector axis."""

    builder: MachineIRBuilder
    max_tile_elements: int

    def allocate_temporary(self, prototype: Node, domain: IterationDomain, lane: Var | None) -> Load:
        """Return an uninitialized view over `domain`, with the dtype of `prototype`."""

    def emit_assign(
        self, targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain, lane: Var | None
    ) -> None:
        """Store `values` to `targets`, in scalar code if `lane` is None."""

    def emit_vector(self, node: Node, domain: IterationDomain, lane: Var, destination: Load | None = None) -> Load:
        """Return a view of `node`, which may alias a buffer that `node` reads unless there is a `destination`."""

    def emit_copy(self, node: Node, domain: IterationDomain, lane: Var) -> Load:
        """Return a view of `node` in a new temporary."""

    def prepare_scalar_operand(self, node: Node, domain: IterationDomain) -> Node:
        """Return an expression equal to `node` that is cheap to evaluate in scalar code."""


class SelectionContext(Protocol):
    """Selects instructions for statements of the loop IR."""

    builder: MachineIRBuilder
    storage: Storage
    max_tile_elements: int

    def emit_allocate(self, stmt: Allocate) -> None:
        """Assign a layout to the buffer of `stmt`, and allocate it."""

    def emit_assign(self, axes: Sequence[Var], target: Load, value: Node, cond: Node = TRUE) -> None:
        """Select instructions for the assignment `target = value` over `axes`, where `cond` holds."""

    def create_evaluator(self, target: Load) -> EvaluationContext:
        """Return an evaluator whose temporaries are named after the buffer of `target`."""
