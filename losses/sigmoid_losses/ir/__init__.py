"""The expression graph: construction, tracing, stability rewrites, autodiff and lowering."""
