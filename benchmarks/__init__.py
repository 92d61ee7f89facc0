"""Benchmarks of this project against peer implementations. Run them with `make bench`."""
