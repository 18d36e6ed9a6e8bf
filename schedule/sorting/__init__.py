"""Target-independent sort algorithms that emit loop IR. Each sorts one 1-D slice."""
