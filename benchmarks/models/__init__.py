"""Benchmarks of whole exported models."""
