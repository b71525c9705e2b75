// Runs the kernels on a GPU.
#include <stdexcept>
#include <string>

#include "cuda/dual_stream.cuh"

namespace tilefuse::cuda {

extern __shared__ Float4 shared_memory[];

struct ThreadBlock {
  TF_DEVICE int index() const { return blockIdx.x; }
  TF_DEVICE int count() const { return gridDim.x; }
  TF_DEVICE Float4* shared() const { return shared_memory; }

  template <class Body>
  TF_DEVICE void for_each(int items, Body body) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += kThreads) body(item);
    __syncthreads();
  }
};

// __grid_constant__: indexing the layers would otherwise copy the whole struct to each thread's stack.
// Two blocks per SM: with three, the backward pass would spill registers.
template <class Params>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Params params) {
  ThreadBlock block;
  run(block, params);
}

template <class Params>
void launch(const Params& params, int blocks, int shared_float4s, uintptr_t stream) {
  static_assert(sizeof(Params) <= 4096, "CUDA limits a kernel's parameters to 4 KiB");
  kernel<<<blocks, kThreads, shared_float4s * sizeof(Float4), reinterpret_cast<cudaStream_t>(stream)>>>(
      params);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("tilefuse could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error) +
                             ". TILEFUSE_BACKEND=triton runs without these kernels.");
  }
}

template void launch(const ForwardParams&, int, int, uintptr_t);
template void launch(const BackwardParams&, int, int, uintptr_t);
template void launch(const SumPartialsParams&, int, int, uintptr_t);

}  // namespace tilefuse::cuda
