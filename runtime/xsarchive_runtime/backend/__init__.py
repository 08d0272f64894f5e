"""Compilation, SIMD, threads and memory: the only package that uses Numba or llvmlite internals."""
