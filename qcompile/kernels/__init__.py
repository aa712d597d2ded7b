"""Generated GEMM kernels: vector C++ for CPUs and Triton for GPUs."""
