"""What the benchmarks share: data, timing, the machine and the results' files."""
