"""Evaluate expressions over an iteration domain, with one vector instruction for each operation."""

from collections import Counter
from collections.abc import Sequence

from texpr.codegen.davinci.instruction_selection import moves, rules
from texpr.codegen.davinci.instruction_selection.broadcast import emit_broadcast
from texpr.codegen.davinci.instruction_selection.dropout import emit_bitmask_select, match_packed_bits
from texpr.codegen.davinci.instruction_selection.iteration_domain import (
    IterationDomain,
    restrict_domain,
    split_into_cases,
)
from texpr.codegen.davinci.instruction_selection.narrowing import COMPARISONS
from texpr.codegen.davinci.instruction_selection.reductions import emit_reduction
from texpr.codegen.davinci.instruction_selection.rules import VectorOperation
from texpr.codegen.davinci.instruction_selection.stores import emit_store
from texpr.codegen.davinci.instruction_selection.transposes import load_transposed_view
from texpr.codegen.davinci.instruction_selection.vector import emit_compare_and_select, emit_elementwise_op
from texpr.codegen.davinci.instruction_selection.views import allocate_view, emit_scalar_copy, is_view
from texpr.codegen.davinci.machine_ir import (
    MachineIRBuilder,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    reinterpret_address,
)
from texpr.ir import expr
from texpr.ir.dtypes import FLOAT16, FLOAT32
from texpr.ir.expr import (
    FALSE,
    Load,
    Node,
    Var,
    as_load,
    collect_loads,
    collect_unconditional_nodes,
    create_axis,
    iterate_postorder,
)
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.ir.traversal import compute_topological_order

_ACCUMULATING_INSTRUCTIONS = ("vmla", "vmadd", "vaxpy")
"""Instructions whose first source operand is also their destination."""


class VectorEvaluator:
    def __init__(self, builder: MachineIRBuilder, name: str, max_tile_elements: int) -> None:
        """Create an evaluator that splits reductions of more than `max_tile_elements` terms into chunks."""
        self.builder, self.name, self.max_tile_elements = builder, name, max_tile_elements
        # `row_ends` maps each view to the lane index from which its rows hold no data.
        self.row_ends: dict[Load, Node] = {}

    def allocate_temporary(self, prototype: Node, domain: IterationDomain, lane: Var | None) -> Load:
        view = allocate_view(self.builder, f"{self.name}.t", prototype.dtype, domain, lane)
        if lane is not None:
            self.row_ends[view] = domain[lane][1]
        return view

    def emit_assign(
        self, targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain, lane: Var | None
    ) -> None:
        if domain.nonempty_cond is FALSE:
            return
        if lane is None or lane not in domain:
            self._emit_scalar_assign(targets, values, domain)
        elif len(targets) == 1 and is_view(targets[0], domain, lane):
            self.emit_vector(values[0], domain, lane, targets[0])
        else:
            views = _DagEmitter(self, domain, lane).emit_roots(values, is_stored=True)
            target_buffers = {target.buffer for target in targets}
            views = [
                self.emit_copy(view, domain, lane) if view.buffer in target_buffers and len(views) > 1 else view
                for view in views
            ]
            for target, view in zip(targets, views):
                emit_store(self.builder, target, view, domain, lane)

    def _emit_scalar_assign(self, targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain) -> None:
        values = self._precompute_reductions(values, domain)
        if len(values) > 1:
            temporaries = [self.allocate_temporary(value, domain, None) for value in values]
            for view, value in zip(temporaries, values):
                emit_scalar_copy(self.builder, view, value, domain)
            values = temporaries
        for target, value in zip(targets, values):
            emit_scalar_copy(self.builder, target, value, domain)

    def _precompute_reductions(self, roots: Sequence[Node], domain: IterationDomain) -> Sequence[Node]:
        unconditional_nodes, replacements = collect_unconditional_nodes(roots), dict[Node, Node]()
        for node in iterate_postorder(roots, lambda node: not isinstance(node, Reduce)):
            if isinstance(node, ReductionItem) and node in unconditional_nodes and node not in replacements:
                reduction, node_domain = Reduction.from_node(node.reduce_node), domain.keep_axes(node.free_variables)
                replacements.update(
                    zip(
                        reduction.create_results(),
                        emit_reduction(self, reduction, node_domain, select_default_lane(node, node_domain)),
                    )
                )
        return [simplify_node(root) for root in expr.replace_nodes(roots, replacements)] if replacements else roots

    def emit_vector(self, node: Node, domain: IterationDomain, lane: Var, destination: Load | None = None) -> Load:
        """Return a view of `node`: contiguous along `lane`, or a broadcast block if it does not depend on `lane`."""
        return _DagEmitter(self, domain, lane).emit_roots([node], destination)[0]

    def emit_copy(self, node: Node, domain: IterationDomain, lane: Var) -> Load:
        return self.emit_vector(node, domain, lane, self.allocate_temporary(node, domain, lane))

    def prepare_scalar_operand(self, node: Node, domain: IterationDomain) -> Node:
        """Return an expression equal to `node` that is cheap to evaluate in scalar code."""
        node_domain = domain.keep_axes(node.free_variables)
        if not node.has_load and not any(isinstance(item, Reduce) for item in iterate_postorder([node])):
            return simplify_node(node)
        if (lane := select_default_lane(node, node_domain)) is not None:
            return self.emit_vector(node, node_domain, lane)
        register = self.builder.allocate_array(self.name, node.dtype)[()]
        self._emit_scalar_assign([register], [node], node_domain)
        return register

    def emit_block_broadcast(self, node: Node, domain: IterationDomain) -> Load:
        """Return a view with one block per row, filled with `node`, which must be constant along each row."""
        if isinstance(node, Load) and node.args and get_flat_buffer(node).root.is_block_broadcast:
            return node
        is_widened = (
            node.op == "cast"
            and node.args[0].dtype is FLOAT16
            and node.dtype is FLOAT32
            and domain.get_dependent_variables(node)
        )
        value = self.prepare_scalar_operand(node.args[0] if is_widened else node, domain)
        node_domain = domain.keep_axes(node.free_variables)
        lane = create_axis("lane", get_block_lane_count(value.dtype))
        node_domain = node_domain.add_axes(lane)
        view = (
            load_transposed_view(self.builder, as_load(value), node_domain, lane)
            if value.has_load and node_domain.get_dependent_variables(value)
            else None
        )
        if view is None:
            emit_broadcast(
                self.builder, view := self.allocate_temporary(value, node_domain, lane), value, node_domain, lane
            )
        view = self.emit_vector(view.cast(node.dtype), node_domain, lane)
        get_flat_buffer(view).root.is_block_broadcast = True
        return substitute_variables([view], {lane: expr.ZERO})[0]

    def emit_scalar_fallback(self, node: Node, domain: IterationDomain, lane: Var, destination: Load) -> None:
        """Compute `node`, which has no vector instruction, on the scalar pipe. Its operands are first staged in UB."""
        unconditional_nodes, prepared_operands = collect_unconditional_nodes([node]), dict[Node, Node]()

        def is_scalar_node(subexpression: Node) -> bool:
            if (
                subexpression is node
                or not subexpression.has_load
                or subexpression not in unconditional_nodes
                or isinstance(subexpression, Reduce)
            ):
                return subexpression is node
            if isinstance(subexpression, Load):
                prepared_operands[subexpression] = moves.stage_load_for_scalar_reads(
                    self.builder, subexpression, domain
                )
            elif (
                not isinstance(subexpression, ReductionItem)
                and subexpression.dtype.is_float
                and lane in subexpression.free_variables
                and _has_vector_instruction(subexpression, domain)
            ):
                prepared_operands[subexpression] = self.emit_vector(
                    subexpression, domain.keep_axes(subexpression.free_variables), lane
                )
            return subexpression not in prepared_operands

        for _ in iterate_postorder([node], is_scalar_node):
            pass
        self._emit_scalar_assign([destination], expr.replace_nodes([node], prepared_operands), domain)


def select_default_lane(node: Node, domain: IterationDomain) -> Var | None:
    """Return the variable along which a load of `node` is contiguous, or else the last variable of `domain`."""
    dense_axes = (var for load in collect_loads([node]) for var in domain if get_stride(load, var) == 1)
    return next(dense_axes, next(reversed(list(domain)), None))


def _has_vector_instruction(node: Node, domain: IterationDomain) -> bool:
    return (
        rules.match_instruction(node, lambda subexpression: not domain.get_dependent_variables(subexpression))
        is not None
    )


class _DagEmitter:
    """Emits one expression DAG over one domain. It traverses the DAG iteratively and reuses dead temporaries."""

    def __init__(self, evaluator: VectorEvaluator, domain: IterationDomain, lane: Var) -> None:
        self.evaluator, self.builder, self.domain, self.lane = evaluator, evaluator.builder, domain, lane
        self.operations: dict[Node, VectorOperation | None] = {}
        self.resolved_nodes: dict[Node, Node] = {}
        self.remaining_uses: Counter[Node] = Counter()
        self.views: dict[Node, Load] = {}
        self.owned_views: set[Load] = set()
        self.reduction_results: dict[Node, Node] = {}

    def emit_roots(self, roots: Sequence[Node], destination: Load | None = None, is_stored: bool = False) -> list[Load]:
        self.use_counts = Counter(
            arg for node in iterate_postorder(roots, lambda node: node.has_load) for arg in node.args
        )
        roots = [self._resolve_node(root) for root in roots]
        topological_order = compute_topological_order(roots, self._get_operands)
        self.remaining_uses.update(
            [*roots, *(operand for node in topological_order for operand in self._get_operands(node))]
        )
        for node in topological_order:
            self.views[node] = self._emit_node(
                node, destination if node in roots else None, is_stored_root=is_stored and node in roots
            )
        return [self.views[root] for root in roots]

    def _is_uniform(self, node: Node) -> bool:
        return not self.domain.get_dependent_variables(node)

    def _resolve_node(self, node: Node) -> Node:
        """Return an equivalent of `node` that matches a vector operation or needs none."""
        if node not in self.resolved_nodes:
            is_matching_skipped = (
                self.lane not in node.free_variables or node.op in ("load", "item", "var") or self._split_select(node)
            )
            match_result = (
                None
                if is_matching_skipped or match_packed_bits(node, self.domain, self.lane)
                else rules.match_instruction(node, self._is_uniform)
            )
            if isinstance(match_result, Node):
                self.resolved_nodes[node] = self._resolve_node(match_result)
            else:
                self.resolved_nodes[node], self.operations[node] = (
                    node,
                    match_result and self._fuse_multiply_add(node, match_result),
                )
        return self.resolved_nodes[node]

    def _fuse_multiply_add(self, node: Node, operation: VectorOperation) -> VectorOperation:
        """Fuse a float32 multiply and add into one instruction, if it can overwrite an operand with no other use.

        A root is not fused, because its result has a separate destination.
        """

        def is_overwritable(subexpression: Node) -> bool:
            is_computed = subexpression.op not in ("load", "item") and self.use_counts[subexpression] == 1
            return is_computed and self.domain.get_dependent_variables(
                subexpression
            ) == self.domain.get_dependent_variables(node)

        for product, addend in (
            (node.args, node.args[::-1]) if operation.name == "vadd" and node.dtype is FLOAT32 else ()
        ):
            if product.op != "mul" or not is_overwritable(product) or not self.use_counts[node]:
                continue
            a, b = sorted(product.args, key=lambda factor: (self._is_uniform(factor), not is_overwritable(factor)))
            if is_overwritable(addend):
                return (
                    VectorOperation("vaxpy", (addend, a), b)
                    if self._is_uniform(b)
                    else VectorOperation("vmla", (addend, a, b))
                )
            if is_overwritable(a) and not self._is_uniform(b):
                return VectorOperation("vmadd", (a, b, addend))
        return operation

    def _split_select(self, node: Node) -> list[tuple[list[Node], Node]]:
        """Split a `select` on indices into disjoint cases, and return each case's conditions and value."""
        if node.op != "select" or node.args[0].has_load:
            return []
        cond, a, b = node.args
        true_cases, false_cases = split_into_cases(cond), split_into_cases(cond, expected_value=False)
        if true_cases is None or false_cases is None:
            return []
        branches = [*((conds, a) for conds in true_cases), *((conds, b) for conds in false_cases)]
        return sorted(branches, key=lambda branch: not branch[1].has_load)

    def _get_operands(self, node: Node) -> list[Node]:
        operation = self.operations[node]
        return [self._resolve_node(operand) for operand in operation.operands] if operation else []

    def _emit_node(self, node: Node, destination: Load | None, is_stored_root: bool) -> Load:
        evaluator, lane = self.evaluator, self.lane
        domain = self.domain if destination is not None else self.domain.keep_axes(node.free_variables)
        if (operation := self.operations[node]) is not None:
            return self._emit_operation(node, operation, domain, destination, is_stored_root)
        if isinstance(node, Load) and lane in node.free_variables:
            return self._emit_load(node, domain, destination)
        if isinstance(node, ReductionItem) and lane in node.free_variables:
            if node not in self.reduction_results:
                reduction = Reduction.from_node(node.reduce_node)
                self.reduction_results.update(
                    zip(
                        reduction.create_results(),
                        emit_reduction(evaluator, reduction, self.domain.keep_axes(node.free_variables), lane),
                    )
                )
            return evaluator.emit_vector(self.reduction_results[node], domain, lane, destination)
        if lane not in node.free_variables and not (
            destination is not None and node.has_load and self._split_select(node)
        ):
            return self._emit_broadcast(node, domain, destination)
        view = destination if destination is not None else evaluator.allocate_temporary(node, domain, lane)
        if branches := self._split_select(node):
            for conds, value in branches:
                with restrict_domain(self.builder, domain, conds, lane) as subdomain:
                    evaluator.emit_assign([view], [value], subdomain, lane)
        elif mask_loads := match_packed_bits(node, domain, lane):
            emit_bitmask_select(
                self.builder,
                view,
                mask_loads[0],
                [evaluator.emit_vector(branch, domain, lane) for branch in node.args[1:]],
                domain,
                lane,
            )
        else:
            evaluator.emit_scalar_fallback(node, domain, lane, view)
        return view

    def _emit_load(self, load: Load, domain: IterationDomain, destination: Load | None) -> Load:
        evaluator, lane = self.evaluator, self.lane
        needs_transpose = get_stride(load, lane) != 1 and get_stride(load, select_default_lane(load, domain)) == 1
        if load.dtype.size_bytes == 1 and needs_transpose and not domain.get_nonaffine_variables(load):
            # Only 16-bit elements can be transposed.
            return evaluator.emit_vector(
                evaluator.prepare_scalar_operand(load.cast(FLOAT16), domain).cast(load.dtype), domain, lane, destination
            )
        may_overwrite_tail = destination is not None and evaluator.row_ends.get(destination) is domain[lane][1]
        return moves.materialize_load(self.builder, load, domain, lane, destination, may_overwrite_tail)

    def _emit_broadcast(self, node: Node, domain: IterationDomain, destination: Load | None) -> Load:
        if destination is None:
            return self.evaluator.emit_block_broadcast(node, domain)
        if node.has_load and domain.get_dependent_variables(node):
            moves.copy_view(
                self.builder, destination, self.evaluator.emit_block_broadcast(node, domain), domain, self.lane
            )
        else:
            emit_broadcast(
                self.builder, destination, self.evaluator.prepare_scalar_operand(node, domain), domain, self.lane
            )
        return destination

    def _emit_operation(
        self,
        node: Node,
        operation: VectorOperation,
        domain: IterationDomain,
        destination: Load | None,
        is_stored_root: bool,
    ) -> Load:
        builder, lane, operands = self.builder, self.lane, self._get_operands(node)
        source_views = [self.views[operand] for operand in operands]
        self.remaining_uses.subtract(operands)
        if operation.name == "bitcast":
            self.owned_views.discard(source_views[0])
            return moves.materialize_load(
                builder, reinterpret_address(source_views[0], node.dtype), domain, lane, destination
            )
        dead_views = [
            view
            for operand, view in zip(operands, source_views)
            if not self.remaining_uses[operand] and view in self.owned_views
        ]
        reusable_views = [
            view
            for view in dead_views
            if view.dtype is node.dtype and domain.get_dependent_variables(view) == list(domain)
        ]
        if operation.name in _ACCUMULATING_INSTRUCTIONS:
            dst = (
                source_views[0]
                if source_views[0] in reusable_views
                else self.evaluator.emit_copy(source_views[0], domain, lane)
            )
            source_views = source_views[1:]
        else:
            # If `is_stored_root`, allocate a separate buffer, so that the store delays the reuse of only that buffer.
            destinations = [destination] if destination is not None else [] if is_stored_root else reusable_views
            dst = destinations[0] if destinations else self.evaluator.allocate_temporary(node, domain, lane)
        if operation.name in COMPARISONS:
            emit_compare_and_select(builder, operation.name, domain, lane, [dst, *source_views])
        elif operation.name in rules.BITWISE_INSTRUCTIONS.values():
            moves.emit_bitwise_op(builder, operation.name, domain, lane, [dst, *source_views])
        else:
            scalars = (
                [] if operation.scalar is None else [self.evaluator.prepare_scalar_operand(operation.scalar, domain)]
            )
            emit_elementwise_op(builder, operation.name, domain, lane, [dst, *source_views], *scalars)
        self.owned_views.add(dst)
        return (
            dst
            if destination is None or dst is destination
            else moves.materialize_load(builder, dst, domain, lane, destination)
        )
