"""The CUDA C++ back end: launchers of the kernels in csrc/cuda, and the sizes that they take."""
