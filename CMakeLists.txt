cmake_minimum_required(VERSION 3.25)
project(pipeshard VERSION 0.1.0 LANGUAGES C CXX)

option(PIPESHARD_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(PIPESHARD_INSTALL "Add the rules for installing and packaging" ${PROJECT_IS_TOP_LEVEL})
option(PIPESHARD_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
set(PIPESHARD_SANITIZER "" CACHE STRING "Build only tests, under a sanitizer: address or thread")

include(cmake/Dependencies.cmake)
include(cmake/Sanitizers.cmake)
include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)

if(PIPESHARD_SANITIZER)
  set(only_what_tests_need EXCLUDE_FROM_ALL)
endif()

add_subdirectory(pipeshard ${only_what_tests_need})
if(PIPESHARD_INSTALL AND NOT PIPESHARD_SANITIZER)
  include(cmake/Install.cmake)
endif()

if(PIPESHARD_BUILD_TESTS)
  enable_testing()
  if(NOT PIPESHARD_SANITIZER)
    add_subdirectory(examples)
  endif()
  add_subdirectory(tests)
endif()
