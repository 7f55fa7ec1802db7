"""Benchmarks. Each figure stands beside a baseline from the same run."""
