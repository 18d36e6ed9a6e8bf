"""The accumulators of a register tile stay in registers."""

import re

import pytest

import texpr as tx

SINGLE_BLOCK_LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", re.MULTILINE)
VECTOR_SPILL = re.compile(r"%[xyz]mm\d+, -?\d*\(%rsp\)")


@pytest.mark.parametrize(("m", "k", "n"), [(60, 300, 300), (193, 296, 37), (19, 36, 26), (116, 448, 250)])
def test_matmul_with_partial_tiles_does_not_spill(m, k, n):
    A, B = tx.placeholder((m, k)), tx.placeholder((n, k))
    assembly = tx.build(A @ B.T, [A, B], tx.Host(cpu="znver3", triple="x86_64-unknown-linux-gnu")).assembly()
    loop_bodies = [body for _, body in SINGLE_BLOCK_LOOP.findall(assembly) if "vfmadd" in body]
    assert loop_bodies
    assert not [body for body in loop_bodies if VECTOR_SPILL.search(body)]
