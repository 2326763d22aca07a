"""The kernel on NVIDIA DALI. It is one graph for the GPU and the CPU, so that nearly all of it runs without a GPU."""
