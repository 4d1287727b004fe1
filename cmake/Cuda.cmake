# Finds what the CUDA back end needs, and sets PIPESHARD_HAS_CUDA. No GPU is needed to build it.
set(PIPESHARD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if there is a toolkit")
set(PIPESHARD_HAS_CUDA OFF)

# The module takes the project's code from the program, so that each protobuf type exists once.
function(pipeshard_let_load_modules program)
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON LINK_LIBRARY_OVERRIDE
    "WHOLE_ARCHIVE,pipeshard_base,pipeshard_mesh,pipeshard_plan,pipeshard_runtime")
endfunction()

if(NOT PIPESHARD_CUDA OR PIPESHARD_SANITIZER)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
foreach(library nccl cudnn)
  find_path(${library}_INCLUDE_DIR ${library}.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(${library}_LIBRARY ${library} HINTS ${CUDAToolkit_LIBRARY_DIR})
endforeach()
if(NOT (CUDAToolkit_FOUND AND nccl_INCLUDE_DIR AND nccl_LIBRARY AND cudnn_INCLUDE_DIR
        AND cudnn_LIBRARY))
  set(missing "The CUDA back end needs the CUDA toolkit 12.8 or later, NCCL and cuDNN")
  if(NOT PIPESHARD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${missing}")
  endif()
  message(STATUS "${missing}, and is left out")
  return()
endif()

set(PIPESHARD_HAS_CUDA ON)
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# Later GPUs compile the PTX of sm_90 when they load it.
set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

add_library(pipeshard_cuda_headers INTERFACE)
target_include_directories(pipeshard_cuda_headers INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(pipeshard_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${nccl_INCLUDE_DIR} ${cudnn_INCLUDE_DIR} ${PIPESHARD_GENERATED_DIR})
