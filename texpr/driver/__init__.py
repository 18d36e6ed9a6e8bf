"""The user-facing entry points that build, call and evaluate kernels."""
