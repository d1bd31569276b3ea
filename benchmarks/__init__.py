"""Benchmarks, stand-in models and peers. docs/performance.md has their commands."""
