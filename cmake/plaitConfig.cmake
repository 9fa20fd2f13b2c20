# plait::plait_c serves any language. plait::plait is static, so it needs C++ and its dependencies.
include("${CMAKE_CURRENT_LIST_DIR}/plait_cTargets.cmake")
if(CMAKE_CXX_COMPILER_LOADED AND NOT plait_FIND_COMPONENTS STREQUAL "c")
  include(CMakeFindDependencyMacro)
  find_dependency(OpenMP COMPONENTS CXX)
  find_dependency(Threads)
  include("${CMAKE_CURRENT_LIST_DIR}/plaitTargets.cmake")
endif()
