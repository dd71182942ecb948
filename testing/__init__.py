"""What the tests and the benchmarks share: inputs, comparisons, host models and GPU emulation."""
