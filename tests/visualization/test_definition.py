"""The HTML representation of a tensor: formulas and the dependency graph."""

import numpy as np

import texpr as tx
from tests.visualization.support import extract_graph_svg, extract_text
from texpr import ops


def test_tensor_html_shows_formulas_and_dependency_edges():
    X, k = tx.placeholder((4, 6), name="X"), tx.reduce_axis(6, "k")
    elementwise_sum = X + tx.constant(np.ones(6, "float32"), name="W") + X
    max_index = tx.compute((4,), lambda i: tx.argmax(elementwise_sum[i, k], axis=k), name="index")
    assert extract_text(max_index._repr_html_()).splitlines() == [
        "X: float32[4, 6]",
        "W: float32[6]  # constant",
        "add[i0, i1] = X[i0, i1] + W[i1]",
        "add_1[i0, i1] = add[i0, i1] + X[i0, i1]",
        "index[i] = argmax(add_1[i, k] for k in range(6))",
    ]
    assert extract_graph_svg(max_index).count("marker-end") == 5 and "add_1" in extract_text(
        extract_graph_svg(max_index)
    )


def test_tensor_html_shows_sort_scatter_and_scalar_formulas():
    X, indices = tx.placeholder((5,), name="X"), tx.placeholder((5,), "int64", name="indices")
    assert "S[:] = argsort([X[k] for k in range(5)], descending=True)" in extract_text(
        ops.argsort(X, descending=True, name="S")._repr_html_()
    )
    assert "= scatter_add(" in extract_text(ops.scatter_add(X, indices, X)._repr_html_())
    assert "element_sum = sum(" in extract_text(ops.sum(X, name="element_sum")._repr_html_())


def test_tensor_html_truncates_long_stage_chain():
    x = tx.placeholder((4,))
    for _ in range(1200):
        x = x + x
    assert "Only the 24 nearest" in extract_text(x._repr_html_()) and extract_graph_svg(x).count("<rect") == 24
