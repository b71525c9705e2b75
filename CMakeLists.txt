cmake_minimum_required(VERSION 3.24)
project(tilefuse LANGUAGES CXX)

option(TILEFUSE_CUDA "Build the CUDA kernels if a CUDA compiler is found" ON)
option(TILEFUSE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TILEFUSE_EMULATE_AVX512 "For tests: run AVX-512's vector width and blocking on AVX2" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation could move code from one instruction set into another.
file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/plain_tensors.cpp ${runtime_sources})

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
# GCC's own AVX-512 headers trip this warning.
target_compile_options(settings INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
if(TILEFUSE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_compile_definitions(settings INTERFACE TILEFUSE_SANITIZE)
  target_link_options(settings INTERFACE ${sanitizers})
endif()
target_link_libraries(_C PRIVATE settings)

# Compiles every kernel into namespace tilefuse::${name}, for vectors of ${lanes} floats.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_instruction_set name lanes)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE TILEFUSE_ISA=${name} TILEFUSE_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  # The intrinsics headers would otherwise take much of each file's compile time.
  target_precompile_headers(${name} PRIVATE <cmath> <vector> csrc/cpu/simd.h)
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# Oldest instruction set first: when several objects define an inline function, the linker keeps the first.
add_instruction_set(baseline 4)
# Only baseline code registers and dispatches kernels: see csrc/registry.h.
target_compile_definitions(baseline PRIVATE TILEFUSE_BASELINE)
target_compile_definitions(_C PRIVATE TILEFUSE_BASELINE TILEFUSE_ISA=baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx2 8 ${avx2_flags})
  if(TILEFUSE_EMULATE_AVX512)
    add_instruction_set(avx512 16 ${avx2_flags})
    target_compile_definitions(_C PRIVATE TILEFUSE_EMULATE_AVX512)
  else()
    add_instruction_set(avx512 16 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
  target_compile_definitions(settings INTERFACE TILEFUSE_X86)
endif()

if(TILEFUSE_CUDA)
  add_subdirectory(csrc/cuda)
endif()
