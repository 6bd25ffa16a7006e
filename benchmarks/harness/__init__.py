"""Checking, timing and reporting that the benchmarks share."""
