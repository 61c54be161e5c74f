"""The compilers of an expression graph: framework operations, LLVM for a CPU, Triton for CUDA."""
