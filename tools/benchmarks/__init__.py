"""Speed, memory and size benchmarks."""
