"""Tune a convolution with its ReLU, store the best schedule in a database, and build a kernel from it.

    python tutorials/autotune.py --trials 64 --database tuning.db

Running the script again with a larger --trials resumes the search.
"""

import argparse

import numpy as np

import texpr as tx

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--trials", type=int, default=32, help="total trial count, including trials in the database")
parser.add_argument("--database", default="tuning.db", help="file that stores the trials and the best schedule")
options = parser.parse_args()

X = tx.placeholder((1, 16, 28, 28), name="X")
W = tx.placeholder((32, 16, 3, 3), name="W")
Y = tx.ops.relu(tx.ops.conv(X, W, name="conv"))

result = tx.tune(Y, [X, W], trials=options.trials, database=options.database)
print(result.history, result, result.script(), sep="\n\n")

# With database=, tx.build uses the best stored schedule and runs no search.
kernel = tx.build(Y, [X, W], database=options.database)

rng = np.random.default_rng(0)
x, w = rng.standard_normal(X.shape, "float32"), rng.standard_normal(W.shape, "float32")
windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
np.testing.assert_allclose(kernel(x, w), np.maximum(np.einsum("ncyxij,ocij->noyx", windows, w), 0), atol=1e-3)
print("The tuned kernel agrees with NumPy.")
