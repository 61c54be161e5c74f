"""The composed back end, which evaluates a graph with the tensor operations of a framework."""
