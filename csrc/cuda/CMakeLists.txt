# tilefuse._cuda, built where there is a CUDA compiler.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "tilefuse: found no working nvcc, so the CUDA C++ kernels are left out. GPUs will run the "
                 "Triton kernels. To include them, put nvcc on PATH or set CUDACXX.")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The driver compiles the PTX for any other GPU, from Turing on.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 89-real 90-real)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(NOTICE "tilefuse: the CUDA C++ kernels are left out. They need nvcc 12 or later, and "
                 "${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}. GPUs will run the Triton kernels.")
  return()
endif()
message(STATUS "tilefuse: building the CUDA C++ kernels for ${CMAKE_CUDA_ARCHITECTURES}")

pybind11_add_module(_cuda NO_EXTRAS module.cpp launch.cu)
target_include_directories(_cuda PRIVATE ..)
# The static runtime looks for a driver at the first launch, so the module imports on any machine.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON)
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
