# For find_package(pipeshard). It gives the library pipeshard::pipeshard, and the program
# pipeshard::program.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/pipeshard-targets.cmake)
