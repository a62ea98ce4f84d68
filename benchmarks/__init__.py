"""Benchmarks of poolq beside its peers."""
