"""Physics: stencils, particles and small tensors. One formula serves texpr, NumPy and XLA where it can."""

import numpy as np

import texpr as tx
from benchmarks.programs.formulas import create_formula_program
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops

GRID, VOLUME = sample_normal(1500, 1500, dtype="float64"), sample_normal(128, 128, 128)
PARTICLES = sample_uniform(2000, 3, dtype="float64")
VELOCITIES = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
LATTICE_WEIGHTS = (np.outer([1, 4, 1], [1, 4, 1]).ravel() / 36).astype("float32")


def compute_heat_step(xp, u):
    return u[1:-1, 1:-1] + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


def compute_heat_steps(xp, u):
    for _ in range(8):
        u = compute_heat_step(xp, u)
    return u


def sum_neighbors(xp, u):
    return sum(xp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1))


def compute_reaction_diffusion(xp, u, v):
    reaction = u * v * v
    return (
        u + 0.16 * (sum_neighbors(xp, u) - 4 * u) - reaction + 0.03 * (1 - u),
        v + 0.08 * (sum_neighbors(xp, v) - 4 * v) + reaction - 0.09 * v,
    )


def compute_life_step(xp, cells):
    columns = cells + xp.roll(cells, 1, 0) + xp.roll(cells, -1, 0)
    counts = columns + xp.roll(columns, 1, 1) + xp.roll(columns, -1, 1)
    return (counts == 3) | ((counts == 4) & (cells == 1))


def compute_gravity(xp, positions):
    offsets = positions[None] - positions[:, None]
    squares = (offsets * offsets).sum(-1) + 1e-3
    return (offsets / (squares * xp.sqrt(squares))[..., None]).sum(1)


def compute_lennard_jones_energy(xp, positions):
    offsets = positions[None] - positions[:, None]
    offsets = offsets - xp.round(offsets)
    inverse_sixth_powers = (1e-3 / ((offsets * offsets).sum(-1) + 1e-3)) ** 3
    return xp.triu(inverse_sixth_powers * inverse_sixth_powers - inverse_sixth_powers, 1).sum()


def compute_distances(xp, positions):
    return xp.sqrt(((positions[None] - positions[:, None]) ** 2).sum(-1))


def compute_cross_product(xp, a, b):
    return xp.stack([a[:, i - 2] * b[:, i - 1] - a[:, i - 1] * b[:, i - 2] for i in range(3)], 1)


def compute_lattice_step(xp, f):
    density = f.sum(0)
    u, v = (sum(int(c) * f[i] for i, c in enumerate(VELOCITIES[:, axis])) / density for axis in (0, 1))
    planes = []
    for i, (cx, cy) in enumerate(VELOCITIES.tolist()):
        speed = cx * u + cy * v
        equilibrium = float(LATTICE_WEIGHTS[i]) * density * (1 + 3 * speed + 4.5 * speed**2 - 1.5 * (u * u + v * v))
        planes.append(xp.roll(f[i] + 0.6 * (equilibrium - f[i]), (cx, cy), (0, 1)))
    return xp.stack(planes)


def compute_lorenz_steps(xp, x, y, z):
    for _ in range(20):
        x, y, z = x + 0.01 * (y - x), y + 0.001 * (x * (28 - z) - y), z + 0.001 * (x * y - 2.7 * z)
    return x, y, z


def compute_multigrid_restriction(xp, u):
    rows = u[:-2:2] + 2 * u[1:-1:2] + u[2::2]
    return (rows[:, :-2:2] + 2 * rows[:, 1:-1:2] + rows[:, 2::2]) / 16


def compute_interpolated_field(xp, field, positions):
    cells = positions.astype("int32")
    left, right = xp.take(field, cells), xp.take(field, cells + 1)
    return left + (positions - cells.astype(positions.dtype)) * (right - left)


def compute_sparse_product(xp, values, columns, x):
    return (values * xp.take(x, columns)).sum(1)


def compute_csr_product(scipy, values, columns, x):
    row_starts = np.arange(0, values.size + 1, values.shape[1], "int32")
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), row_starts), (len(x),) * 2, copy=False) @ x


PROGRAMS = [
    create_formula_program("heat step, float64 1500x1500", [GRID], compute_heat_step),
    create_formula_program("eight heat steps", [GRID], compute_heat_steps),
    create_formula_program(
        "periodic wave step, 128x128x128", [VOLUME] * 2, lambda xp, u, old: 1.4 * u - old + 0.1 * sum_neighbors(xp, u)
    ),
    create_formula_program("reaction-diffusion step", [sample_uniform(1000, 1000)] * 2, compute_reaction_diffusion),
    create_formula_program("Game of Life, 2048x2048", [sample_integers(2048, 2048, stop=2)], compute_life_step),
    create_formula_program(
        "Ising energy, 2048x2048",
        [sample_integers(2048, 2048, stop=2, dtype="int8")],
        lambda xp, spins: (spins * (xp.roll(spins, 1, 0) + xp.roll(spins, 1, 1))).sum(),
    ),
    create_formula_program("lattice Boltzmann step, 9x400x400", [sample_uniform(9, 400, 400)], compute_lattice_step),
    create_formula_program("multigrid restriction", [GRID], compute_multigrid_restriction),
    create_formula_program("gravity of 2000 bodies", [PARTICLES], compute_gravity),
    create_formula_program("Lennard-Jones energy of 2000 atoms", [PARTICLES], compute_lennard_jones_energy),
    create_formula_program(
        "distances of 2000 atoms",
        [PARTICLES],
        compute_distances,
        scipy=lambda scipy, positions: scipy.spatial.distance.cdist(positions, positions),
    ),
    create_formula_program(
        "structure factor, 1000 wave vectors",
        [sample_normal(1000, 3, dtype="float64"), PARTICLES],
        lambda xp, k, r: xp.cos(k @ r.T).sum(1) ** 2 + xp.sin(k @ r.T).sum(1) ** 2,
    ),
    create_formula_program("cross products, 1M", [sample_normal(1_000_000, 3)] * 2, compute_cross_product),
    create_formula_program("20 Lorenz steps, 200000", [sample_normal(200_000)] * 3, compute_lorenz_steps),
    create_formula_program(
        "field interpolation, 2M particles",
        [sample_normal(4097), sample_uniform(2_000_000, bounds=(0, 4095))],
        compute_interpolated_field,
    ),
    create_formula_program(
        "sparse product, 200000 rows of 9",
        [
            sample_normal(200_000, 9, dtype="float64"),
            sample_integers(200_000, 9, stop=200_000, dtype="int32"),
            sample_normal(200_000, dtype="float64"),
        ],
        compute_sparse_product,
        scipy=compute_csr_product,
    ),
    create_formula_program(
        "rotated stress tensors, 200000",
        [sample_normal(200_000, 3, 3, dtype="float64")] * 2,
        lambda xp, r, stress: xp.einsum("nij,njk,nlk->nil", r, stress, r),
    ),
    create_formula_program(
        "spectral element derivative, 4000x8x8x8",
        [sample_normal(8, 8, dtype="float64"), sample_normal(4000, 8, 8, 8, dtype="float64")],
        lambda xp, matrix, u: xp.einsum("jm,eimk->eijk", matrix, u),
        numpy=np.matmul,
    ),
    Program(
        "four-index transform, 30 orbitals",
        [sample_normal(30, 30, 30, 30, dtype="float64"), sample_normal(30, 30, dtype="float64")],
        lambda g, c: ops.einsum("pqrs,pi,qj,rk,sl->ijkl", g, c, c, c, c),
        numpy=lambda g, c: np.einsum("pqrs,pi,qj,rk,sl->ijkl", g, c, c, c, c, optimize=True),
        torch=lambda torch, g, c: torch.einsum("pqrs,pi,qj,rk,sl->ijkl", g, c, c, c, c),
    ),
    Program(
        "radial distribution of 2000 atoms",
        [PARTICLES],
        lambda positions: ops.bincount((compute_distances(tx, positions) * 100).astype("int32"), 174)[1:],
        scipy=lambda scipy, positions: (
            2 * np.bincount((scipy.spatial.distance.pdist(positions) * 100).astype("int32"), minlength=174)[1:]
        ),
    ),
]
