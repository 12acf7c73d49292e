"""Ranking nodes and GPUs for a replica, with Numba on the CPU or CuPy on a GPU. The two decide alike, bit for bit.

`scorer.py` is the interface. It keeps a `table.py` of scores, in the `arrays.py` that the kernels of `cpu.py` or
`gpu.py` work on. `mix.py` and `prices.py` prepare the `defrag` policy. docs/scoring.md describes the policies.
"""
