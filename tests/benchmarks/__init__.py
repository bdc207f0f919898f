"""Benchmarks, which `make bench` runs, and the scripts that they share with the tests."""
