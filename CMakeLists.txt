cmake_minimum_required(VERSION 3.20)
project(greenroom LANGUAGES C)

if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
    message(FATAL_ERROR "Greenroom's CPU library needs GCC or Clang. On Windows, install MinGW-w64.")
endif()

# Loaded by ctypes. It is built for any processor of its kind, and picks its kernels at run time.
add_library(greenroom_cpu MODULE
    native/cpu/attention.c
    native/cpu/depth.c
    native/cpu/dequantize.c
    native/cpu/disk.c
    native/cpu/driver_calls.c
    native/cpu/experts.c
    native/cpu/indexer.c
    native/cpu/isa.c
    native/cpu/kernels_avx2.c
    native/cpu/kernels_avx512.c
    native/cpu/kernels_avxvnni.c
    native/cpu/kernels_scalar.c
    native/cpu/misses.c
    native/cpu/ngram.c
    native/cpu/pieces.c
    native/cpu/pool.c
    native/cpu/project.c
    native/cpu/recurrent.c
    native/cpu/relative.c
    native/cpu/router.c
    native/cpu/service.c
    native/cpu/sinkhorn.c
    native/cpu/streams.c
    native/cpu/tower.c
)
set_target_properties(greenroom_cpu PROPERTIES PREFIX "" C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden)

# Fusing a multiply and an add would change bits. The two -fno flags change none, and let loops be vectorised.
target_compile_options(greenroom_cpu PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_compile_options(greenroom_cpu PRIVATE -Wall -Wextra -Wno-unused-parameter)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # Keeps the kernels' instructions in the order of their source. GCC's own order runs out of AVX2's registers.
    target_compile_options(greenroom_cpu PRIVATE -fno-tree-ter)
endif()

if(WIN32)
    target_sources(greenroom_cpu PRIVATE native/cpu/system_windows.c native/cpu/unmap_windows.c)
    target_link_options(greenroom_cpu PRIVATE -static)
    if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
        # GCC does not align the stack for spilt vectors on Windows.
        target_compile_options(greenroom_cpu PRIVATE -Wa,-muse-unaligned-vector-move)
    endif()
else()
    find_package(Threads REQUIRED)
    target_sources(greenroom_cpu PRIVATE native/cpu/system_posix.c)
    target_link_libraries(greenroom_cpu PRIVATE Threads::Threads m)
endif()

install(TARGETS greenroom_cpu LIBRARY DESTINATION greenroom/native)

# The GPU kernels ship as source: NVRTC compiles them for the user's card on first use.
install(DIRECTORY native/cuda native/quant DESTINATION greenroom/native)
