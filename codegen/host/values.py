"""Emits expressions as LLVM values. In a vectorized loop, every value that depends on the lane is a vector.

Both branches of a `select` are evaluated. This is safe because a load that occurs in only one branch is masked by its
bounds condition, and every other load is in bounds in all active lanes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set
from contextlib import contextmanager

from texpr.analysis.accesses import compute_bounds_conditions
from texpr.codegen.host.address import Address, compute_address
from texpr.codegen.host.arithmetic import ArithmeticEmitter
from texpr.codegen.host.llvm_builder import FunctionBuilder, Value, create_integer_constant, get_element_type
from texpr.codegen.host.memory import PADDING_BYTES, Mask, MemoryEmitter
from texpr.codegen.host.target import Host
from texpr.codegen.host.transpose import TransposeTile, plan_transpose_tiles
from texpr.ir.affine import extract_affine_constraint
from texpr.ir.constant_folding import fold_at_points
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import (
    TRUE,
    Buffer,
    Load,
    Node,
    Var,
    collect_loads,
    collect_unconditional_nodes,
    create_conjunction,
    iterate_postorder,
)
from texpr.ir.layout import split_lane_offsets
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import Assign, collect_expressions, collect_written_buffers

_SELECTION_OPS = ("select", "min", "max", "fast_min", "fast_max")


class ExpressionEmitter:
    def __init__(self, builder: FunctionBuilder, host: Host) -> None:
        self.builder = builder
        self.arithmetic_emitter, self.memory_emitter = (
            ArithmeticEmitter(builder, host),
            MemoryEmitter(builder, host, self.emit_expression),
        )
        self.lane_var: Var | None = None
        self.lane_count = 1
        self.mask: Mask = None
        self._cached_values: dict[Node, Value] = {}
        self._load_dependent_nodes: list[Node] = []  # the cached nodes that contain a load, in postorder
        self._unconditional_nodes: Set[Node] = frozenset()
        self._forwarded_values: dict[Load, Value] = {}  # the values of the stores that were not emitted
        self._paired_extrema: set[Node] = set()
        self._tiles: dict[Load, TransposeTile] = {}
        self._addresses: dict[Load, Address] = {}

    @contextmanager
    def enter_scope(self, variable_values: dict[Var, Value] | None = None) -> Iterator[None]:
        """Bind `variable_values`.

        On exit, discard the values cached in the scope, which may not dominate later code.
        """
        outer_values = self._cached_values
        self._cached_values = outer_values.copy()
        self._cached_values.update((variable_values or {}).items())
        yield
        self._cached_values = outer_values

    @contextmanager
    def enter_vector_loop(self, lane_var: Var, lane_count: int) -> Iterator[None]:
        self.lane_var, self.lane_count, self._addresses = lane_var, lane_count, {}
        with self.enter_scope({lane_var: create_integer_constant("i64", range(lane_count))}):
            yield
        self.lane_var, self.lane_count, self._addresses = None, 1, {}

    def get_address(self, load: Load) -> Address:
        if load not in self._addresses:
            self._addresses[load] = compute_address(load, self.lane_var, self.lane_count)
        return self._addresses[load]

    def emit_expressions(self, roots: Sequence[Node], is_unconditional: bool = True) -> list[Value]:
        """Emit `roots`, which are expressions outside assignments."""
        self._unconditional_nodes = collect_unconditional_nodes(roots) if is_unconditional else frozenset()
        values = [self.emit_expression(root) for root in roots]
        self._invalidate_loads()
        return values

    def _invalidate_loads(self, start_index: int = 0, buffers: Set[Buffer] | None = None) -> None:
        """Invalidate the load-dependent values cached since `start_index`: all, or those that depend on `buffers`."""
        recent_nodes = self._load_dependent_nodes[start_index:]
        stale_nodes = set(recent_nodes) if buffers is None else _find_dependent_nodes(recent_nodes, buffers)
        self._load_dependent_nodes[start_index:] = [node for node in recent_nodes if node not in stale_nodes]
        for node in stale_nodes:
            self._cached_values.pop(node, None)

    def _cache_value(self, node: Node, value: Value) -> None:
        self._cached_values[node] = value
        if node.has_load:
            self._load_dependent_nodes.append(node)

    def emit_expression(self, root: Node) -> Value:
        if root not in self._cached_values:
            for node in iterate_postorder([root], self._visit_node):
                self._cache_value(node, self._emit_op(node, [self._cached_values[arg] for arg in node.args]))
                self.builder.split_long_block(self._cached_values[node])
        return self._cached_values[root]

    def _visit_node(self, node: Node) -> bool:
        if node not in self._cached_values and (value := self._try_emit_leaf_node(node)) is not None:
            self._cache_value(node, value)
        return node not in self._cached_values

    def _try_emit_leaf_node(self, node: Node) -> Value | None:
        if isinstance(node, Load):
            return self._emit_load(node)
        if self.lane_var is None or self.lane_var not in node.free_variables or node.dtype.is_float:
            return None
        if len(node.free_variables) == 1 and (
            lane_values := fold_at_points(node, {self.lane_var: range(self.lane_count)}, self.lane_count)
        ):
            return create_integer_constant(get_element_type(node.dtype), lane_values)
        if (affine_form := extract_affine_constraint(node)) is not None:
            # A lane guard becomes a 32-bit comparison of one scalar with a constant vector, for indices of any size.
            base, lane_offsets = split_lane_offsets(affine_form, self.lane_var, self.lane_count)
            if lane_offsets is not None and max(map(abs, lane_offsets)) < 2**30:
                clamped_base = self.emit_expression(simplify_node(base.to_node().max(-(2**30)).min(2**30)))
                narrow_base = self.builder.emit_cast("trunc", clamped_base, "i32")
                return self.builder.emit_binary_op(
                    "icmp sge", narrow_base, create_integer_constant("i32", [-offset for offset in lane_offsets])
                )
        return None

    def _emit_op(self, node: Node, args: list[Value]) -> Value:
        if node.op == "shuffle":
            if args[1].constant_lanes is None:
                return self.arithmetic_emitter.emit_variable_shuffle(*args)
            return (
                args[0] if args[0].lane_count == 1 else self.builder.emit_shuffle(args[0], None, args[1].constant_lanes)
            )
        if self._is_second_of_pair(node):
            accumulator, candidate = map(self.emit_expression, node.args[0].args)
            return self.arithmetic_emitter.emit_min_max_of_three(node.op, accumulator, candidate, args[1])
        if node.op == "ballot":
            return self.builder.emit_cast(
                "zext", self.builder.emit_bitmask(self.builder.emit_splat(args[0], self.lane_count)), "i64"
            )
        if node.op == "select" and args[0].constant_lanes is not None and len(set(args[0].constant_lanes)) == 1:
            return args[1 if args[0].constant_lanes[0] else 2]
        return self.arithmetic_emitter.emit_op(node, args)

    def _is_second_of_pair(self, node: Node) -> bool:
        """Return whether `node` is at an even position in a chain of float minima or maxima on x86.

        It then shares one NaN test with the previous operation, whose own result is unused unless it has other users.
        """
        if node.op not in ("min", "max") or not node.dtype.is_float or self.arithmetic_emitter.host.is_arm:
            return False
        previous_node = node.args[0]
        is_pair = previous_node.op == node.op and previous_node not in self._paired_extrema
        if is_pair := is_pair and not any(arg.is_const for arg in (*node.args, *previous_node.args)):
            self._paired_extrema.add(node)
        return is_pair

    def _compute_load_guard(self, load: Load) -> Node | None:
        """Return the condition that masks `load`, or None if the mask of the active lanes applies."""
        is_unconditional = load in self._unconditional_nodes
        if is_unconditional and (
            self.mask is None or self._is_safe_for_inactive_lanes(load, self.mask.constant_lanes or ())
        ):
            return TRUE
        bounds_cond = simplify_node(create_conjunction(compute_bounds_conditions(load)))
        return (
            None if is_unconditional and bounds_cond is not TRUE and self.get_address(load).stride != 0 else bounds_cond
        )

    def _is_safe_for_inactive_lanes(self, load: Load, active_lanes: Sequence[int]) -> bool:
        """Return whether `load`, which is in bounds in `active_lanes`, can be unmasked.

        No mask is required if the inactive lanes are also in bounds, or access only the buffer's padding.
        """
        has_padding = (
            self.memory_emitter.storage[load.buffer].is_temporary
            and self.lane_count * load.dtype.size_bytes <= PADDING_BYTES
        )
        if any(active_lanes[:1]) and has_padding and self.get_address(load).stride == 1:
            return True
        has_constant_lane_offsets = any(active_lanes) and self.get_address(load).lane_offsets is not None
        return has_constant_lane_offsets and not any(
            self.lane_var in cond.free_variables for cond in compute_bounds_conditions(load)
        )

    def _emit_load(self, load: Load) -> Value:
        if load in self._forwarded_values:
            return self.builder.emit_splat(self._forwarded_values[load], self.lane_count)
        address, guard = self.get_address(load), self._compute_load_guard(load)
        if address.stride == 0 and guard is not None and self.lane_var in guard.free_variables:
            address = Address(address.buffer, address.offset, address.base, None)
        mask = self.mask if guard is None else None if guard is TRUE else self.emit_expression(guard)
        tile = self._tiles.get(load) or self._plan_tiles([load]).get(load)
        value = (
            tile.emit_column_load(address.base.offset, mask)
            if tile
            else self.memory_emitter.emit_load(address, self.lane_count, mask)
        )
        return self.builder.emit_binary_op("icmp ne", value, 0) if load.dtype is BOOL else value

    def _plan_tiles(self, accesses: Sequence[Load], are_loads: bool = True) -> dict[Load, TransposeTile]:
        accesses_by_row: dict[Hashable, list[Load]] = defaultdict(list)
        for access in accesses:
            if (self.get_address(access).stride or 0) > 1:
                accesses_by_row[
                    self.get_address(access).row_key, self._compute_load_guard(access) if are_loads else None
                ].append(access)
        tiles_by_access = {}
        for row_accesses in accesses_by_row.values():
            offsets = [self.get_address(access).base.offset for access in row_accesses]
            tiles_by_offset = plan_transpose_tiles(
                self.memory_emitter, self.get_address(row_accesses[0]), self.lane_count, offsets
            )
            tiles_by_access.update(
                {
                    access: tiles_by_offset[offset]
                    for access, offset in zip(row_accesses, offsets)
                    if offset in tiles_by_offset
                }
            )
        return tiles_by_access

    def emit_assignments(self, assignments: Sequence[Assign]) -> None:
        """Emit consecutive `assignments` together, so that their strided accesses can share dense accesses."""
        operands = [(*(i for target in stmt.targets for i in target.args), *stmt.values) for stmt in assignments]
        roots, written_buffers = [node for nodes in operands for node in nodes], collect_written_buffers(assignments)
        dependent_nodes = _find_dependent_nodes(roots, written_buffers)
        self._unconditional_nodes = invariant_nodes = collect_unconditional_nodes(roots) - dependent_nodes
        self._tiles = self._plan_tiles([load for load in collect_loads(roots) if load not in dependent_nodes])
        store_tiles = self._plan_stores(assignments, {load.buffer for load in collect_loads(roots)})
        deferred_values: dict[Buffer, dict[int, Value]] = defaultdict(dict)
        remaining_store_counts = self._count_repeated_stores(assignments)
        for stmt, nodes in zip(assignments, operands):
            start_index = len(self._load_dependent_nodes)
            self._unconditional_nodes = collect_unconditional_nodes(nodes)
            self._unconditional_nodes |= {load for load in collect_loads(nodes) if load in invariant_nodes}
            # Emit all loads, including those in addresses, before any store.
            for load in collect_loads(nodes[: -len(stmt.values)]):
                self.emit_expression(load)
            for target, value in zip(stmt.targets, list(map(self._emit_stored_value, stmt.targets, stmt.values))):
                if remaining_store_counts[target] > 1:
                    remaining_store_counts[target] -= 1
                    self._forwarded_values[target] = value
                elif target in store_tiles:
                    deferred_values[target.buffer][self.get_address(target).base.offset] = self.builder.emit_splat(
                        value, self.lane_count
                    )
                else:
                    self._forwarded_values.pop(target, None)
                    self._emit_store(target, value)
            self._invalidate_loads(start_index, buffers=written_buffers)
        for tile in {id(tile): tile for tile in store_tiles.values()}.values():
            tile.emit_column_stores(deferred_values[tile.address.buffer], self.mask)
        self._tiles = {}
        self._invalidate_loads()

    def _count_repeated_stores(self, assignments: Sequence[Assign]) -> Counter[Load]:
        """Count the stores to each dense vector that is the only part of its buffer that `assignments` access.

        Only the last of them is emitted. LLVM's first optimization level does not remove the others.
        """
        store_counts = Counter(target for stmt in assignments for target in stmt.targets)
        candidates = [target for target, store_count in store_counts.items() if store_count > 1]
        access_counts = Counter(
            load.buffer for load in collect_loads(collect_expressions(assignments if candidates else ()))
        )
        return Counter(
            {
                target: store_counts[target]
                for target in candidates
                if access_counts[target.buffer] == 1
                and target.dtype is not BOOL
                and not any(index.has_load for index in target.args)
                and self.get_address(target).stride == 1
            }
        )

    def _emit_store(self, target: Load, value: Value) -> None:
        address = self.get_address(target)
        # Inactive lanes may write elements that are never read: in an accumulator that ignores them, or in a buffer
        # that was allocated under the current mask.
        can_write_inactive_lanes = self.mask is not None and (
            target.buffer.ignores_inactive_lanes or self.mask is self.memory_emitter.storage[target.buffer].mask
        )
        mask = (
            None
            if can_write_inactive_lanes and address.stride == 1 and not compute_bounds_conditions(target)
            else self.mask
        )
        self.memory_emitter.emit_store(address, value, self.lane_count, mask)

    def _emit_stored_value(self, target: Load, node: Node) -> Value:
        value = self.emit_expression(node)
        if value.element_type == "i1":
            return self.builder.emit_cast("zext", value, "i8")
        may_equal_target = node.op in _SELECTION_OPS and target in node.args
        return self.memory_emitter.emit_blend_barrier(self.get_address(target), value) if may_equal_target else value

    def _plan_stores(self, assignments: Sequence[Assign], read_buffers: Set[Buffer]) -> dict[Load, TransposeTile]:
        """Return tiles for the stores that can be deferred and combined: disjoint stores to an unread buffer."""
        targets_by_buffer: dict[Buffer, list[Load]] = defaultdict(list)
        for target in (target for stmt in assignments for target in stmt.targets if target.buffer not in read_buffers):
            targets_by_buffer[target.buffer].append(target)
        tiles_by_access = {}
        for buffer_targets in targets_by_buffer.values() if self.lane_count > 1 else ():
            addresses = [self.get_address(target) for target in buffer_targets]
            offsets = {address.base.offset for address in addresses}
            is_single_row = len({address.row_key for address in addresses}) == 1 and not any(
                address.offset.has_load for address in addresses
            )
            are_disjoint = len(offsets) == len(buffer_targets) and max(offsets) - min(offsets) < (
                addresses[0].stride or 0
            )
            if is_single_row and are_disjoint and len(buffer_targets) > 1:
                tiles_by_access.update(self._plan_tiles(buffer_targets, are_loads=False))
        return tiles_by_access


def _find_dependent_nodes(nodes: Sequence[Node], buffers: Set[Buffer]) -> set[Node]:
    """Return the nodes in `nodes` and their operands whose values depend on any of `buffers`."""
    dependent_nodes: set[Node] = set()
    for node in iterate_postorder(nodes, lambda node: node.has_load):
        if (isinstance(node, Load) and node.buffer in buffers) or not dependent_nodes.isdisjoint(node.args):
            dependent_nodes.add(node)
    return dependent_nodes
