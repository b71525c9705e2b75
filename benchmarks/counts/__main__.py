"""Prints the table of counts in docs/gpu.md: python -m benchmarks.counts"""

from benchmarks.counts.table import markdown

print(markdown())
