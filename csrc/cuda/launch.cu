// Runs the kernels on a GPU.
#include <stdexcept>
#include <string>

#include "cuda/dual_stream.cuh"

namespace tilefuse::cuda {

extern __shared__ Quad shared_memory[];

struct ThreadBlock {
  TF_DEVICE int index() const { return blockIdx.x; }
  TF_DEVICE int count() const { return gridDim.x; }
  TF_DEVICE Quad* shared() const { return shared_memory; }

  template <class Body>
  TF_DEVICE void for_each(int items, Body body) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += kThreads) body(item);
    __syncthreads();
  }
};

// __grid_constant__: indexing the layers would otherwise copy the whole argument to each thread's stack.
// Room for a third block on a multiprocessor would make the backward pass spill registers.
template <class Call>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Call call) {
  ThreadBlock block;
  run(block, call);
}

template <class Call>
void launch(const Call& call, int blocks, int shared_quads, uintptr_t stream) {
  static_assert(sizeof(Call) <= 4096, "the most that a kernel's arguments may take");
  kernel<<<blocks, kThreads, shared_quads * sizeof(Quad), reinterpret_cast<cudaStream_t>(stream)>>>(call);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("tilefuse could not launch a CUDA kernel: ") +
                             cudaGetErrorString(error) +
                             ". TILEFUSE_BACKEND=triton runs without these kernels.");
  }
}

template void launch(const Forward&, int, int, uintptr_t);
template void launch(const Backward&, int, int, uintptr_t);
template void launch(const SumPartials&, int, int, uintptr_t);

}  // namespace tilefuse::cuda
