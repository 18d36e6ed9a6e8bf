"""The host back end: emits LLVM IR with explicit vectors, and runs it with a JIT compiler."""
