"""Genetics: genotype matrices of small integers, sequences and expression counts."""

import numpy as np

from benchmarks.programs.formulas import create_formula_program
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops

GENOTYPES = sample_integers(10_000, 1000, stop=3, dtype="int8")
SEQUENCE, READS = sample_integers(8_000_000, stop=4), sample_integers(50_000, 151, stop=4)
COUNTS = sample_uniform(2000, 3000, bounds=(0, 20))


def compute_relationship_matrix(xp, genotypes):
    dosages = genotypes.astype("float32")
    standardized = (dosages - dosages.mean(1, keepdims=True)) / dosages.std(1, keepdims=True)
    return standardized.T @ standardized / len(genotypes)


def compute_kmer_codes(sequence):
    return sum(sequence[i : len(sequence) - 5 + i].astype("int32") << 2 * i for i in range(6))


def compute_motif_scores(xp, sequence, weights):
    length = len(sequence) - len(weights) + 1
    return sum(xp.take(weights[i], sequence[i : length + i]) for i in range(len(weights)))


def compute_welch_statistics(xp, counts):
    a, b = counts[:800], counts[800:]
    return (a.mean(0) - b.mean(0)) / xp.sqrt(a.var(0) / len(a) + b.var(0) / len(b))


def compute_entropies(xp, counts):
    frequencies = (counts + 1) / (counts + 1).sum(1, keepdims=True)
    return -(frequencies * xp.log(frequencies)).sum(1)


def compute_dissimilarities(xp, counts):
    totals = counts.sum(1)
    return xp.abs(counts[:, None] - counts).sum(-1) / (totals[:, None] + totals)


def define_cluster_sums(counts, labels):
    return ops.scatter_add(ops.zeros((20, counts.shape[1])), ops.broadcast_to(labels[:, None], counts.shape), counts)


PROGRAMS = [
    create_formula_program("allele counts, int8 10000x1000", [GENOTYPES], lambda xp, g: g.sum(1)),
    create_formula_program("heterozygous sites of each sample", [GENOTYPES], lambda xp, g: (g == 1).sum(0)),
    create_formula_program(
        "genotype counts", [GENOTYPES], lambda xp, g: xp.stack([(g == value).sum(1) for value in range(3)], 1)
    ),
    create_formula_program(
        "polygenic scores", [GENOTYPES, sample_normal(10_000)], lambda xp, g, effects: effects @ g.astype("float32")
    ),
    create_formula_program(
        "relationship matrix", [sample_integers(5000, 500, stop=3, dtype="int8")], compute_relationship_matrix
    ),
    create_formula_program(
        "pairwise differences, 300x5000",
        [sample_integers(300, 5000, stop=4)],
        lambda xp, sequences: (sequences[:, None] != sequences).sum(-1),
    ),
    create_formula_program("reverse complement, 50000x151", [READS], lambda xp, reads: 3 - reads[:, ::-1]),
    create_formula_program(
        "one-hot encoding", [READS], lambda xp, reads: reads[..., None] == xp.arange(4).astype("uint8")
    ),
    create_formula_program("lowest quality of each read", [READS], lambda xp, reads: reads.min(1)),
    create_formula_program("first low-quality base", [READS], lambda xp, reads: (reads == 0).argmax(1)),
    create_formula_program(
        "GC content of windows, 8M", [SEQUENCE], lambda xp, s: ((s == 1) | (s == 2)).reshape(-1, 100).sum(1)
    ),
    Program(
        "6-mer counts",
        [SEQUENCE],
        lambda sequence: ops.bincount(compute_kmer_codes(sequence), 4096),
        numpy=lambda sequence: np.bincount(compute_kmer_codes(sequence), minlength=4096),
        tolerance=0,
    ),
    create_formula_program(
        "motif scores, 1M", [sample_integers(1_000_000, stop=4), sample_normal(12, 4)], compute_motif_scores
    ),
    create_formula_program(
        "log-normalized counts, 2000x3000", [COUNTS], lambda xp, x: xp.log1p(x / x.sum(1, keepdims=True) * 1e4)
    ),
    create_formula_program("dispersion of each gene", [COUNTS], lambda xp, x: x.var(0) / x.mean(0)),
    create_formula_program("Welch statistics", [COUNTS], compute_welch_statistics),
    create_formula_program("Shannon entropies", [COUNTS], compute_entropies),
    create_formula_program("Bray-Curtis dissimilarities, 400x500", [sample_uniform(400, 500)], compute_dissimilarities),
    create_formula_program("quantile normalization reference", [COUNTS], lambda xp, x: xp.sort(x, 1).mean(0)),
    Program(
        "sums of 20 clusters",
        [COUNTS, sample_integers(2000, stop=20, dtype="int64")],
        define_cluster_sums,
        numpy=lambda counts, labels: (np.arange(20)[:, None] == labels).astype("float32") @ counts,
        torch=lambda torch, counts, labels: torch.zeros(20, counts.shape[1]).index_add_(0, labels, counts),
    ),
]
