# A project of its own that uses Pipeshard: the installed one, or with -DPIPESHARD_GIT=URL one that
# it fetches and builds.
cmake_minimum_required(VERSION 3.25)
project(train_a_sine LANGUAGES CXX)

if(PIPESHARD_GIT)
  include(FetchContent)
  set(PIPESHARD_TAG main CACHE STRING "The branch, tag or commit to fetch")
  FetchContent_Declare(pipeshard GIT_REPOSITORY ${PIPESHARD_GIT} GIT_TAG ${PIPESHARD_TAG})
  FetchContent_MakeAvailable(pipeshard)
else()
  find_package(pipeshard 0.1 REQUIRED)
endif()

add_executable(train ../train.cc)
target_link_libraries(train PRIVATE pipeshard::pipeshard)
