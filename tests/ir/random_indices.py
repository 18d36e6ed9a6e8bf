"""Random index expressions and their values at every point of a small domain."""

import itertools
import random

from texpr.ir.expr import Node, create_axis, create_select

EXTENTS = (7, 4, 5)
DOMAIN_POINTS = list(itertools.product(*map(range, EXTENTS)))
INTEGER_FUNCTIONS = min, max, lambda condition, a, b: a if condition else b, abs


def generate_index_function(rng, tree_depth):
    """Return a function that builds one random index expression from IR nodes, scalar expressions or Python integers.

    Its parameters are `variables` and `functions`, the implementations of min, max, select and abs.
    """
    if tree_depth == 0:
        dim, scale, offset = rng.randrange(3), rng.choice([1, 1, 2, 4, 6, -3]), rng.choice([0, 0, 1, -5, 8])
        return lambda variables, functions: variables[dim] * scale + offset
    build_lhs, build_rhs, constant = (
        generate_index_function(rng, tree_depth - 1),
        generate_index_function(rng, rng.randrange(tree_depth)),
        rng.choice([1, 2, 3, 4, 6, 8, 12]),
    )
    return rng.choice(
        [
            lambda variables, functions: build_lhs(variables, functions) + build_rhs(variables, functions),
            lambda variables, functions: build_lhs(variables, functions) - build_rhs(variables, functions) * constant,
            lambda variables, functions: build_lhs(variables, functions) // constant,
            lambda variables, functions: functions[3](build_lhs(variables, functions) - constant),
            lambda variables, functions: build_lhs(variables, functions) % constant,
            lambda variables, functions: (
                build_lhs(variables, functions) // constant * constant
                + build_lhs(variables, functions) % constant
                + build_rhs(variables, functions)
            ),
            lambda variables, functions: functions[0](build_lhs(variables, functions), build_rhs(variables, functions)),
            lambda variables, functions: functions[1](build_lhs(variables, functions), build_rhs(variables, functions)),
            lambda variables, functions: functions[2](
                build_lhs(variables, functions) < build_rhs(variables, functions),
                build_lhs(variables, functions) + constant,
                build_rhs(variables, functions),
            ),
        ]
    )


def generate_case(seed):
    rng, variables = random.Random(seed), [create_axis(name, extent) for name, extent in zip("ijk", EXTENTS)]
    build_index = generate_index_function(rng, rng.randint(1, 3))
    return (
        variables,
        build_index(variables, (Node.min, Node.max, create_select, lambda x: x.apply_unary("abs"))),
        {indices: build_index(indices, INTEGER_FUNCTIONS) for indices in DOMAIN_POINTS},
    )
