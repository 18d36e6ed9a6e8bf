"""The expression IR: a hash-consed DAG that both definitions and loop nests use.

Equal expressions are the same object, so `is` compares them and a shared term is stored once.
This module does not simplify; see `simplify`. `op_table` defines the ops.

A node with data other than operands has its own class: `Constant`, `Var`, `Load`, `Failure` and `RangeAssumption` here,
and `Reduce` and `ReductionItem` in `reduction`. The other nodes are instances of `Operation`.
"""

import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import ClassVar, Literal, Self

import numpy as np

from texpr.float_state import use_default_float_state
from texpr.ir.dtypes import BOOL, FLOAT64, INT64, DType
from texpr.ir.op_table import compute_op_range, limit_range
from texpr.limits import MAX_EXTENT

type Operand = Node | int | float
type VariableRole = Literal["spatial", "reduce", "size", "value"]
DOT_PRODUCT_LENGTHS = {"dot2": 2, "dot4": 4}
"""The number of products that each packed dot product op accumulates."""

_interned_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_creation_counter = itertools.count()
_NO_VARIABLES: frozenset[Var] = frozenset()


class Node:
    """The base class of immutable expressions. Create them with the `create_` functions or with Python's operators.

    A subclass declares its fields as slots and overrides `payload` and `replace_args`.
    Its factory function sets the fields of a new instance and returns the result of `intern`.
    """

    __slots__ = (
        *("op", "dtype", "args", "creation_index", "free_variables", "has_load", "lo", "hi"),
        *("cached_simplification", "affine_form", "digest", "__weakref__"),
    )
    is_const: ClassVar[bool] = False
    op: str
    dtype: DType
    args: tuple[Node, ...]
    creation_index: int
    free_variables: frozenset[Var]
    has_load: bool  # This is True if the node is or contains a load.
    lo: int  # `lo` and `hi` are inclusive bounds on the value of an integer or bool node.
    hi: int
    cached_simplification: Node | Literal[True] | None  # True means that the node is already simplified.
    affine_form: object  # `get_affine_form` caches its result here, and checks its class.
    digest: int | None  # `compute_sort_key` caches the content hash here.

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.payload!r}>"

    def __bool__(self) -> bool:
        raise TypeError(f"the IR node {self!r} has no truth value")

    def __deepcopy__(self, memo: object) -> Node:
        return self  # Nodes are interned and compared by identity.

    @property
    def payload(self) -> Hashable:
        """The fields of the subclass as one value, for code that compares or prints nodes of any class."""
        return None

    @property
    def integer_value(self) -> int:
        """The value of this node, which must be an integer or bool constant."""
        if isinstance(self, Constant) and isinstance(self.value, int):
            return self.value
        raise TypeError(f"expected an integer constant, got {self!r}")

    def replace_args(self, args: tuple[Node, ...]) -> Node:
        """Return the node with the same op, dtype and fields, and with the operands `args`."""
        raise TypeError(f"{self!r} has no operands to replace")

    def intern(
        self,
        op: str,
        dtype: DType,
        args: tuple[Node, ...],
        payload_key: Hashable = None,
        bounds: tuple[int, int] | None = None,
        bound_variables: frozenset[Var] = _NO_VARIABLES,
    ) -> Self:
        """Return the existing node that equals this new instance, or else initialize and return this instance.

        `payload_key` identifies the fields of the subclass. `bounds` overrides the value range derived from `args`.
        `bound_variables` are free in `args` but not in this node.
        """
        # The key uses the ids of operands. With references to them, a recurrence, which loads from its own buffer,
        # could never be garbage-collected.
        key = (op, dtype, payload_key, *map(id, args))
        node = _interned_nodes.get(key)
        if node is None:
            self._initialize(op, dtype, args, bounds)
            if bound_variables:
                self.free_variables -= bound_variables
            node = _interned_nodes.setdefault(key, self)
        if isinstance(node, type(self)):
            return node
        raise TypeError(f"the op {op!r} belongs to both {type(node).__name__} and {type(self).__name__}")

    def _initialize(self, op: str, dtype: DType, args: tuple[Node, ...], bounds: tuple[int, int] | None) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.creation_index, self.cached_simplification, self.affine_form, self.digest = (
            next(_creation_counter),
            None,
            None,
            None,
        )
        free_variables, has_load = _NO_VARIABLES, op == "load"
        for arg in args:
            has_load = has_load or arg.has_load
            if not arg.free_variables <= free_variables:
                free_variables = free_variables | arg.free_variables if free_variables else arg.free_variables
        self.free_variables, self.has_load = free_variables, has_load
        if bounds is None or dtype.is_float:
            self.lo, self.hi = compute_op_range(op, dtype, args)
        else:
            self.lo, self.hi = limit_range(bounds, dtype)

    def coerce_operand(self, other: Operand) -> Node:
        """Return `other` as a node. A Python scalar takes the type of this node."""
        return other if isinstance(other, Node) else create_const(other, self.dtype)

    def apply_binary(self, op: str, other: Operand) -> Node:
        return create_node(op, self.dtype, (self, self.coerce_operand(other)))

    def apply_unary(self, op: str) -> Node:
        return create_node(op, self.dtype, (self,))

    def cast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else create_node("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else create_node("bitcast", dtype, (self,))

    def eq(self, other: Operand) -> Node:
        return create_node("eq", BOOL, (self, self.coerce_operand(other)))

    def ne(self, other: Operand) -> Node:
        return create_node("ne", BOOL, (self, self.coerce_operand(other)))

    def min(self, other: Operand) -> Node:
        return self.apply_binary("min", other)

    def max(self, other: Operand) -> Node:
        return self.apply_binary("max", other)

    def __lt__(self, other: Operand) -> Node:
        return create_node("lt", BOOL, (self, self.coerce_operand(other)))

    def __le__(self, other: Operand) -> Node:
        return create_node("le", BOOL, (self, self.coerce_operand(other)))

    def __gt__(self, other: Operand) -> Node:
        return self.coerce_operand(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.coerce_operand(other) <= self

    def __add__(self, other: Operand) -> Node:
        return self.apply_binary("add", other)

    def __radd__(self, other: Operand) -> Node:
        return self.coerce_operand(other) + self

    def __sub__(self, other: Operand) -> Node:
        return self.apply_binary("sub", other)

    def __rsub__(self, other: Operand) -> Node:
        return self.coerce_operand(other) - self

    def __mul__(self, other: Operand) -> Node:
        return self.apply_binary("mul", other)

    def __rmul__(self, other: Operand) -> Node:
        return self.coerce_operand(other) * self

    def __truediv__(self, other: Operand) -> Node:
        return self.apply_binary("div", other)

    def __rtruediv__(self, other: Operand) -> Node:
        return self.coerce_operand(other) / self

    def __floordiv__(self, other: Operand) -> Node:
        return self.apply_binary("floordiv", other)

    def __mod__(self, other: Operand) -> Node:
        return self.apply_binary("mod", other)

    def __and__(self, other: Operand) -> Node:
        return self.apply_binary("and", other)

    def __or__(self, other: Operand) -> Node:
        return self.apply_binary("or", other)

    def __xor__(self, other: Operand) -> Node:
        return self.apply_binary("xor", other)

    def __lshift__(self, other: Operand) -> Node:
        return self.apply_binary("shl", other)

    def __rshift__(self, other: Operand) -> Node:
        return self.apply_binary("shr", other)

    def __neg__(self) -> Node:
        return self.apply_unary("neg")

    def __invert__(self) -> Node:
        return self.apply_unary("not")


class Operation(Node):
    """The result of applying `op` to `args`."""

    __slots__ = ()

    def replace_args(self, args: tuple[Node, ...]) -> Node:
        return create_node(self.op, self.dtype, args)


class Constant(Node):
    """A literal, with the op "const"."""

    __slots__ = ("value",)
    is_const = True
    value: int | float  # The value is a bool, int or float that `dtype` represents exactly.

    @property
    def payload(self) -> int | float:
        return self.value


class Var(Node):
    """A variable, with the op "var". Variables are distinct even if their names are equal."""

    __slots__ = ("name", "optional_extent", "origin", "role")
    name: str
    role: VariableRole
    optional_extent: Node | None  # An axis ranges over `range(extent)`; other variables have only `lo` and `hi`.
    origin: Var | None  # `origin` is the user-defined axis that this variable is a copy of, if any.

    @property
    def payload(self) -> str:
        return self.name

    @property
    def extent(self) -> Node:
        """The extent of this variable, which must be an axis."""
        if self.optional_extent is None:
            raise TypeError(f"the variable {self.name} has no extent")
        return self.optional_extent


class Load(Node):
    """The element of `buffer` at the indices `args`, with the op "load". It is also the target of an assignment."""

    __slots__ = ("buffer",)
    buffer: Buffer

    @property
    def payload(self) -> Buffer:
        return self.buffer

    def replace_args(self, args: tuple[Node, ...]) -> Load:
        return _create_load(self.buffer, args)


class Failure(Node):
    """A node whose evaluation raises `BoundsError`, with the op "fail". `args` are the index and the extent."""

    __slots__ = ("access_description",)
    access_description: str  # The `BoundsError` message starts with this text.

    @property
    def payload(self) -> str:
        return self.access_description

    def replace_args(self, args: tuple[Node, ...]) -> Failure:
        index, extent = args
        return create_failure(self.dtype, index, extent, self.access_description)


class RangeAssumption(Node):
    """The assumption that the operand lies within `bounds`, with the op "within". Its value is the operand."""

    __slots__ = ("bounds",)
    bounds: tuple[int, int]  # Unlike `lo` and `hi`, these inclusive bounds may exceed the limits of `dtype`.

    @property
    def payload(self) -> tuple[int, int]:
        return self.bounds

    def replace_args(self, args: tuple[Node, ...]) -> RangeAssumption:
        (value,) = args
        return assume_range(value, *self.bounds)


class Producer:
    """The base class of definitions that compute the elements of a buffer, such as `Stage`."""


@dataclass(eq=False)
class Buffer:
    """A tensor in a definition, or storage in a loop nest."""

    name: str
    shape: tuple[Node, ...]
    dtype: DType
    data_source: Producer | np.ndarray | None = None  # This is the defining stage, or the data of a constant.
    scope: str = "global"
    is_double_buffered: bool = False  # If True, consecutive iterations alternate between two copies on an accelerator.
    ignores_inactive_lanes: bool = False  # If True, a value that a masked-off lane would store is never read.
    strides: tuple[Node, ...] | None = None  # The element strides of an input that is not dense and row-major.

    def __deepcopy__(self, memo: object) -> Buffer:
        return self  # Loads refer to a buffer by identity.

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, index: Operand | Sequence[Operand]) -> Load:
        indices = index if isinstance(index, Sequence) else (index,)
        return _create_load(self, tuple(map(as_index, indices)))

    @property
    def is_constant(self) -> bool:
        """Whether `data_source` is an array that holds the buffer's data."""
        return isinstance(self.data_source, np.ndarray)

    @property
    def constant_data(self) -> np.ndarray:
        """The data of this buffer, which must be a constant."""
        if not isinstance(self.data_source, np.ndarray):
            raise TypeError(f"the buffer {self.name} is not a constant")
        return self.data_source

    @property
    def element_count(self) -> int | None:
        """The number of elements, or None if an extent is symbolic."""
        if all(extent.is_const for extent in self.shape):
            return math.prod(extent.integer_value for extent in self.shape)
        return None


def create_node(op: str, dtype: DType, args: tuple[Node, ...]) -> Node:
    """Return the interned node that applies `op` to `args` and has the result type `dtype`."""
    # This is `Operation().intern(op, dtype, args)`, without the allocation when the node exists, which is common.
    key = (op, dtype, None, *map(id, args))
    if (node := _interned_nodes.get(key)) is None:
        node = Operation()
        node._initialize(op, dtype, args, None)
        node = _interned_nodes.setdefault(key, node)
    return node


def _create_load(buffer: Buffer, indices: tuple[Node, ...]) -> Load:
    node = Load()
    node.buffer = buffer
    return node.intern("load", buffer.dtype, indices, id(buffer))  # A reference to `buffer` would leak a recurrence.


def create_failure(dtype: DType, index: Node, extent: Node, access_description: str) -> Failure:
    node = Failure()
    node.access_description = access_description
    return node.intern("fail", dtype, (index, extent), access_description)


def _intern_constant(value: int | float, dtype: DType) -> Constant:
    node = Constant()
    node.value = value
    if isinstance(value, float):  # hex() distinguishes -0.0 from 0.0, and makes NaN equal to itself
        return node.intern("const", dtype, (), value.hex())
    return node.intern("const", dtype, (), value, (int(value), int(value)))


@lru_cache(maxsize=1024)
def _create_integer_const(value: int, dtype: DType) -> Constant:
    """Return an integer constant. It is cached because index arithmetic repeatedly creates the same constants."""
    return _intern_constant(dtype.wrap_integer(value), dtype)


@use_default_float_state
def _round_float(value: int | float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(float(value)))


def create_const(value: int | float, dtype: DType = INT64) -> Constant:
    """Return a constant node for `value`, rounded or wrapped to `dtype`."""
    if dtype is BOOL:
        value = bool(value)
    elif dtype.is_integer:
        return _create_integer_const(int(value), dtype)
    elif dtype is FLOAT64:
        value = float(value)
    else:
        value = _round_float(value, dtype)
    return _intern_constant(value, dtype)


# The declared type is `Node`, because these are the initial values of many expressions.
TRUE: Node = create_const(True, BOOL)
FALSE: Node = create_const(False, BOOL)
ZERO: Node = create_const(0)
ONE: Node = create_const(1)


def as_index(value: Operand) -> Node:
    return value if isinstance(value, Node) else create_const(value)


def as_load(node: Node) -> Load:
    """Return `node`, which must be a load, such as a rewritten assignment target."""
    if not isinstance(node, Load):
        raise TypeError(f"expected a load, got {node!r}")
    return node


def as_constant(node: Node) -> Constant:
    """Return `node`, which must be a constant."""
    if not isinstance(node, Constant):
        raise TypeError(f"expected a constant, got {node!r}")
    return node


def as_var(node: Node) -> Var:
    """Return `node`, which must be a variable."""
    if not isinstance(node, Var):
        raise TypeError(f"expected a variable, got {node!r}")
    return node


def _create_variable(
    name: str,
    role: VariableRole,
    dtype: DType,
    bounds: tuple[int, int],
    extent: Node | None = None,
    origin: Var | None = None,
) -> Var:
    var = Var()  # A variable is not interned, because it equals no other node.
    var.name, var.role, var.optional_extent, var.origin = name, role, extent, origin
    var._initialize("var", dtype, (), bounds)
    var.free_variables = frozenset((var,))
    return var


def create_axis(name: str, extent: Operand, role: VariableRole = "spatial", origin: Var | None = None) -> Var:
    """Return a new variable that ranges over `range(extent)`."""
    extent = as_index(extent)
    return _create_variable(name, role, INT64, (0, max(extent.hi - 1, 0)), extent, origin)


def copy_axis(var: Var, role: VariableRole | None = None, extent: Operand | None = None) -> Var:
    """Return a new variable with the same name and user-defined origin axis as `var`."""
    origin = var if var.origin is None else var.origin
    return create_axis(var.name, var.extent if extent is None else extent, role or var.role, origin)


def create_loop_variable(name: str, lo: int, hi: int) -> Var:
    """Return a new loop variable that has no extent, only the inclusive bounds `lo` and `hi`."""
    return _create_variable(name, "spatial", INT64, (lo, max(lo, hi)))


def create_value_variable(name: str, dtype: DType) -> Var:
    """Return a new variable that can hold any value of `dtype`."""
    return _create_variable(name, "value", dtype, dtype.limits)


@cache
def get_size_variable(name: str) -> Var:
    """Return the unique variable for the symbolic size `name`, whose value is bound at call time."""
    return _create_variable(name, "size", INT64, (0, MAX_EXTENT))


def is_size(var: Var) -> bool:
    return var.role == "size"


def get_loop_variables(node: Node) -> frozenset[Var]:
    """Return the free variables of `node` other than symbolic sizes."""
    return frozenset(var for var in node.free_variables if not is_size(var))


def compute_sort_key(node: Node) -> tuple[int, int]:
    """Return a key that is the same in every run: variables in creation order, then other nodes by content hash."""
    if isinstance(node, Var):
        return -1, node.creation_index
    for descendant in (
        iterate_postorder([node], lambda descendant: descendant.digest is None) if node.digest is None else ()
    ):
        operand_digests = [arg.digest for arg in descendant.args]
        descendant.digest = zlib.crc32(repr((descendant.op, _get_label(descendant), operand_digests)).encode())
    return node.digest or 0, node.creation_index


def _get_label(node: Node) -> str | int | float:
    match node:
        case Constant():
            return node.value
        case Var():
            return node.name
        case Load():
            return node.buffer.name
    return ""


def sort_nodes[N: Node](nodes: Iterable[N]) -> list[N]:
    return sorted(nodes, key=compute_sort_key)


def create_select(cond: Node, a: Operand, b: Operand) -> Node:
    typed_operand = a if isinstance(a, Node) else as_index(b)
    return create_node(
        "select", typed_operand.dtype, (cond, typed_operand.coerce_operand(a), typed_operand.coerce_operand(b))
    )


def assume_range(value: Node, lo: int, hi: int) -> RangeAssumption:
    node = RangeAssumption()
    node.bounds = lo, max(lo, hi)
    return node.intern("within", value.dtype, (value,), node.bounds, node.bounds)


def create_conjunction(conds: Iterable[Node]) -> Node:
    result = TRUE
    for cond in conds:
        result = cond if result is TRUE else result & cond
    return result


def create_short_circuit_and(lhs_cond: Node, rhs_cond: Node) -> Node:
    """Return `left_cond & right_cond`, in a form that executes loads in `rhs_cond` only where `lhs_cond` holds."""
    return create_select(lhs_cond, rhs_cond, FALSE) if rhs_cond.has_load else lhs_cond & rhs_cond


def split_conjuncts(cond: Node) -> list[Node]:
    """Return the conjuncts of `cond`. Each is safe to evaluate where the preceding ones hold."""
    leaf_flags: dict[Node, bool] = {}
    stack = [cond]
    while stack:
        node = stack.pop()
        if node not in leaf_flags:
            leaf_flags[node] = node.op != "and" and not (node.op == "select" and node.args[2] is FALSE)
            stack.extend(() if leaf_flags[node] else node.args[1::-1])
    return [conjunct for conjunct, is_leaf in leaf_flags.items() if is_leaf and conjunct is not TRUE]


def iterate_postorder(roots: Iterable[Node], should_visit: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yield each node under `roots` once, in postorder, without recursion.

    A node for which `should_visit` returns False is neither yielded nor traversed.
    """
    visited_nodes: set[Node] = set()
    ancestors: list[Node] = []
    stack: list[Node | None] = list(roots)
    stack.reverse()
    while stack:
        node = stack.pop()
        if node is None:  # None marks the end of a node's operands.
            yield ancestors.pop()
        elif node not in visited_nodes:
            visited_nodes.add(node)
            if should_visit is not None and not should_visit(node):
                continue
            if node.args:
                ancestors.append(node)
                stack.append(None)
                stack += node.args[::-1]
            else:
                yield node


def collect_loads(roots: Iterable[Node]) -> list[Load]:
    return [node for node in iterate_postorder(roots, lambda node: node.has_load) if isinstance(node, Load)]


def collect_unconditional_nodes(roots: Iterable[Node]) -> set[Node]:
    """Return the nodes under `roots` that are evaluated regardless of the condition of each `select`."""

    def get_unconditional_operands(node: Node) -> tuple[Node, ...]:
        return node.args[:1] if node.op == "select" else node.args

    unconditional_nodes: set[Node] = set()
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in unconditional_nodes:
            unconditional_nodes.add(node)
            stack.extend(get_unconditional_operands(node))
            if node.op == "select":
                stack.extend(
                    arg
                    for arg in get_unconditional_operands(node.args[1])
                    if arg in get_unconditional_operands(node.args[2])
                )
    return unconditional_nodes


def rebuild_node(node: Node, args: tuple[Node, ...]) -> Node:
    return node if args == node.args else node.replace_args(args)


def rewrite_nodes(
    roots: Sequence[Node],
    rewrite_node: Callable[[Node, tuple[Node, ...]], Node],
    should_visit: Callable[[Node], bool] | None = None,
) -> tuple[Node, ...]:
    """Rebuild `roots` bottom-up, calling `rewrite_node` with each original node and its rewritten operands."""
    rewritten_nodes: dict[Node, Node] = {}
    for node in iterate_postorder(roots, should_visit):
        rewritten_nodes[node] = rewrite_node(node, tuple([rewritten_nodes.get(arg, arg) for arg in node.args]))
    return tuple([rewritten_nodes.get(root, root) for root in roots])


def replace_nodes[K: Node](roots: Sequence[Node], mapping: Mapping[K, Node]) -> tuple[Node, ...]:
    """Return `roots` with each key of `mapping` replaced by its value, without simplification."""
    replacements = dict[Node, Node](mapping.items())
    return rewrite_nodes(
        roots, lambda node, args: replacements[node] if node in replacements else rebuild_node(node, args)
    )
