cmake_minimum_required(VERSION 3.25)
project(pipeshard VERSION 0.1.0 LANGUAGES C CXX)

option(PIPESHARD_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(PIPESHARD_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(pipeshard)

if(PIPESHARD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
