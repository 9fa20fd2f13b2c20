cmake_minimum_required(VERSION 3.22)
project(fused_layer LANGUAGES C)

find_package(plait REQUIRED)
add_executable(fused_layer fused_layer.c)
set_target_properties(fused_layer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(fused_layer PRIVATE plait::plait_c m)

# The example, and not plait, needs the CUDA runtime: for its own memory.
option(ON_GPU "Keep the tensors on a GPU" OFF)
if(ON_GPU)
  enable_language(CXX)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(fused_layer PRIVATE ON_GPU)
  target_link_libraries(fused_layer PRIVATE CUDA::cudart)
endif()
