cmake_minimum_required(VERSION 3.18)
project(unweight LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# No -march flag and no OpenMP: isa_*.cpp enable their own instructions, and parallel.cpp borrows
# torch's thread pool at run time.
nanobind_add_module(_native NOMINSIZE
  csrc/cpu/coded_layout.cpp
  csrc/cpu/decoder.cpp
  csrc/cpu/feed_forward.cpp
  csrc/cpu/huffman_code.cpp
  csrc/cpu/isa_avx2.cpp
  csrc/cpu/isa_avx512.cpp
  csrc/cpu/isa_neon.cpp
  csrc/cpu/isa_portable.cpp
  csrc/cpu/module.cpp
  csrc/cpu/pair_code.cpp
  csrc/cpu/palette_layout.cpp
  csrc/cpu/parallel.cpp
  csrc/cpu/resident.cpp
  csrc/cpu/tile_packer.cpp
  csrc/cpu/tile_streams.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION unweight)
# NVRTC compiles these on the machine that runs them.
install(DIRECTORY csrc/cuda/ DESTINATION unweight/cuda_sources)
