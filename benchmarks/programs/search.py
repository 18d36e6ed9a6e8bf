"""Search and ranking: distances, nearest neighbors, lookups and scores."""

import numpy as np

import texpr as tx
from benchmarks.programs.definitions import define_search_sorted, define_windows
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops

VECTORS, QUERY, QUERIES = sample_normal(100_000, 96), sample_normal(96), sample_normal(64, 96)
CODES = sample_integers(1_000_000, 4, stop=2**63, dtype="uint64")


def select_largest(scores, k):
    return np.sort(np.partition(scores, -k)[..., -k:])[..., ::-1]


def define_bit_count(x):
    x = x - (x >> 1 & 0x5555555555555555)
    x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333)
    return (x + (x >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56


def define_edit_distance(words, query):
    def compute_distance(table, word, i, j):
        def read_table(row, column):
            return tx.where((row >= 0) & (column >= 0), table[word, row, column], (row + column + 2).astype("int16"))

        replacement = read_table(i - 1, j - 1) + (words[word, i] != query[j])
        return tx.minimum(tx.minimum(read_table(i - 1, j), read_table(i, j - 1)) + 1, replacement)

    return tx.recurrence((*words.shape, *query.shape), compute_distance, "int16")[:, -1, -1]


def compute_edit_distance(words, query):
    row = [np.full(len(words), j, "int16") for j in range(len(query) + 1)]
    for letters in np.ascontiguousarray(words.T):
        next_row = [row[0] + 1]
        for j, letter in enumerate(query):
            next_row.append(np.minimum(np.minimum(row[j + 1], next_row[j]) + 1, row[j] + (letters != letter)))
        row = next_row
    return row[-1]


def compute_bm25(counts, lengths, weights):
    return (counts * 2.2 / (counts + (0.3 + 0.009 * lengths)[:, None])) @ weights


def compute_min_hashes(tokens, multipliers):
    return (tokens[:, :, None] * multipliers + 12345).min(1)


def compute_matches(text, pattern):
    matches = text[: 1 - len(pattern)] == pattern[0]
    for i in range(1, len(pattern)):
        matches &= text[i : len(text) + 1 - len(pattern) + i] == pattern[i]
    return np.count_nonzero(matches) + np.int64(0)


PROGRAMS = [
    Program(
        "top 10 of one query, 100000x96",
        [VECTORS, QUERY],
        lambda vectors, query: ops.topk(vectors @ query, 10)[0],
        numpy=lambda vectors, query: select_largest(vectors @ query, 10),
        torch=lambda torch, vectors, query: (vectors @ query).topk(10).values,
    ),
    Program(
        "top 10 of 64 queries, 100000x96",
        [VECTORS, QUERIES],
        lambda vectors, queries: ops.topk(queries @ vectors.T, 10)[0],
        numpy=lambda vectors, queries: select_largest(queries @ vectors.T, 10),
        torch=lambda torch, vectors, queries: (queries @ vectors.T).topk(10).values,
    ),
    Program(
        "cosine similarity to one query",
        [VECTORS, QUERY],
        lambda vectors, query: vectors @ query / tx.sqrt((vectors * vectors).sum(1)),
        numpy=lambda vectors, query: vectors @ query / np.sqrt(np.vecdot(vectors, vectors)),
    ),
    Program(
        "unit vectors",
        [VECTORS],
        lambda vectors: vectors / tx.sqrt((vectors * vectors).sum(1, keepdims=True)),
        torch=lambda torch, vectors: torch.nn.functional.normalize(vectors),
        jax=lambda jax, vectors: vectors / jax.numpy.linalg.norm(vectors, axis=1, keepdims=True),
    ),
    Program(
        "nearest of 256 centroids, 20000x96",
        [sample_normal(20_000, 96), sample_normal(256, 96)],
        lambda points, centroids: ops.min((centroids * centroids).sum(1) - 2 * (points @ centroids.T), 1),
        numpy=lambda points, centroids: ((centroids * centroids).sum(1) + points @ (-2 * centroids.T)).min(1),
        torch=lambda torch, x, centroids: torch.addmm(centroids.square().sum(1), x, centroids.T, alpha=-2).amin(1),
    ),
    Program(
        "Manhattan distances, 64 by 10000x96",
        [QUERIES, sample_normal(10_000, 96)],
        lambda queries, vectors: abs(queries[:, None] - vectors).sum(-1),
        torch=lambda torch, queries, vectors: torch.cdist(queries, vectors, 1),
        scipy=lambda scipy, queries, vectors: scipy.spatial.distance.cdist(queries, vectors, "cityblock"),
    ),
    Program(
        "int8 scores of one query, 200000x128",
        [sample_integers(200_000, 128, stop=127, dtype="int8"), sample_integers(128, stop=127, dtype="int8")],
        lambda vectors, query: vectors @ query,
        numpy=lambda vectors, query: np.einsum("nd,d", vectors, query, dtype="int32"),
        torch=lambda torch, vectors, query: torch._int_mm(vectors, query[:, None])[:, 0],
    ),
    Program(
        "float16 scores of one query, 200000x128",
        [sample_normal(200_000, 128, dtype="float16"), sample_normal(128, dtype="float16")],
        lambda vectors, query: vectors @ query,
        torch=lambda torch, vectors, query: vectors @ query,
        tolerance=2e-3,
    ),
    Program(
        "Hamming distances, 1M codes of 256 bits",
        [CODES, sample_integers(4, stop=2**63, dtype="uint64")],
        lambda codes, query: define_bit_count(codes ^ query).sum(1),
        numpy=lambda codes, query: np.bitwise_count(codes ^ query).sum(1),
        jax=lambda jax, codes, query: jax.lax.population_count(codes ^ query).sum(1),
    ),
    Program(
        "product quantization scan, 500000x16",
        [sample_integers(500_000, 16), sample_normal(256, 16)],
        lambda codes, table: ops.take_along_axis(table, codes, 0).sum(1),
        numpy=lambda codes, table: table[codes, np.arange(16)].sum(1),
        jax=lambda jax, codes, table: table[codes, np.arange(16)].sum(1),
    ),
    Program(
        "late interaction, 32 by 500x180x128",
        [sample_normal(32, 128), sample_normal(500, 180, 128)],
        lambda query, documents: (documents @ query.T).max(1).sum(1),
        torch=lambda torch, query, documents: (documents @ query.T).amax(1).sum(1),
    ),
    Program(
        "rescoring 100 candidates of 64 queries",
        [VECTORS, QUERIES, sample_integers(64, 100, stop=100_000, dtype="int64")],
        lambda vectors, queries, candidates: (ops.take(vectors, candidates, 0) * queries[:, None]).sum(-1),
        numpy=lambda vectors, queries, candidates: np.matvec(vectors.take(candidates, 0), queries),
    ),
    Program(
        "binary search, 1M in 100000",
        [lambda rng: np.sort(rng.random(100_000, "float32")), sample_uniform(1_000_000)],
        define_search_sorted,
        numpy=lambda edges, values: np.searchsorted(edges, values, "right"),
        torch=lambda torch, edges, values: torch.searchsorted(edges, values, right=True),
        tolerance=0,
    ),
    Program(
        "BM25 scores, 500000x8",
        [sample_uniform(500_000, 8, bounds=(0, 5)), sample_uniform(500_000, bounds=(9, 200)), sample_uniform(8)],
        compute_bm25,
        numpy=compute_bm25,
        jax=lambda jax, *arrays: compute_bm25(*arrays),
    ),
    Program(
        "128 min-hashes of 2000x200 tokens",
        [sample_integers(2000, 200, stop=2**32, dtype="uint32"), sample_integers(128, stop=2**32, dtype="uint32")],
        compute_min_hashes,
        numpy=compute_min_hashes,
        jax=lambda jax, *arrays: compute_min_hashes(*arrays),
        tolerance=0,
    ),
    Program(
        "edit distances, 50000 words of 12",
        [sample_integers(50_000, 12, stop=26), sample_integers(10, stop=26)],
        define_edit_distance,
        numpy=compute_edit_distance,
    ),
    Program(
        "occurrences of 8 bytes in 16M",
        [sample_integers(16_000_000, stop=4), sample_integers(8, stop=4)],
        lambda text, pattern: ops.all(define_windows(text, 8) == pattern, -1).sum(),
        numpy=compute_matches,
        tolerance=0,
    ),
    Program(
        "ranking, stable argsort of int32 2M",
        [sample_integers(2_000_000, stop=2**30, dtype="int32")],
        ops.argsort,
        numpy=lambda scores: np.sort(scores.astype("int64") << 32 | np.arange(len(scores))) & 0xFFFFFFFF,
        torch=lambda torch, scores: scores.argsort(stable=True),
        tolerance=0,
    ),
    Program(
        "PageRank step, 2M edges",
        [sample_uniform(200_000, dtype="float64"), *[sample_integers(2_000_000, stop=200_000, dtype="int32")] * 2],
        lambda ranks, sources, targets: 0.15 + 0.85 * ops.bincount(targets, 200_000, ops.take(ranks, sources)),
        numpy=lambda ranks, sources, targets: 0.15 + 0.85 * np.bincount(targets, ranks.take(sources), 200_000),
    ),
    Program(
        "filtered top 100 of 4M scores",
        [sample_normal(4_000_000), sample_integers(4_000_000, stop=20)],
        lambda scores, categories: ops.topk(tx.where(categories == 3, scores, -np.inf), 100)[0],
        numpy=lambda scores, categories: select_largest(scores[categories == 3], 100),
    ),
]
