cmake_minimum_required(VERSION 3.19)

# For Windows the compiler is the clang in the ziglang package, which runs on any system. MSVC lacks
# the vector extensions, and MinGW's GCC misaligns AVX values on the stack.
if(CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL "Windows")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import shutil, ziglang; print(shutil.which('zig', path=ziglang.__path__[0]))"
    OUTPUT_VARIABLE zig OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${zig}" zig)
  set(CMAKE_CXX_COMPILER "${zig}" c++ -target x86_64-windows-gnu)
  set(CMAKE_RC_COMPILER "${zig}") # CMake asks for one, and nothing runs it.
endif()

project(unweight LANGUAGES CXX)

if(WIN32)
  set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_COMMAND> -E rm -f <TARGET>" "\"${zig}\" ar qcs <TARGET> <OBJECTS>")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# No -march flag and no OpenMP: cpu/isa/*.cpp enable their own instructions, and parallel.cpp borrows
# torch's thread pool at run time.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

install(TARGETS _native LIBRARY DESTINATION unweight)
# NVRTC compiles these on the machine that runs them.
install(DIRECTORY csrc/cuda/ DESTINATION unweight/cuda_sources)
