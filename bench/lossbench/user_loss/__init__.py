"""Load, call, compare and analyze a user's own loss.

`execution`, `instrumented_execution`, `binding`, `instrumentation`, `loading` and `adapters` run in
the process that holds the loss. The other modules reach it through a `LossProxy` and see only NumPy
arrays. This package starts no process and returns data; `report/` turns that data into text.
"""
