# The real back end on a stand-in for NVIDIA's libraries, with its kernels compiled for the host.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pipeshard/runtime/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-Wno-unknown-pragmas")
file(GLOB standin_sources CONFIGURE_DEPENDS standin/*.cc emulation/*.cc)
add_library(cuda_standin_objects OBJECT ${kernels} ${standin_sources})
# Its files take the place of those with the same path.
target_include_directories(cuda_standin_objects BEFORE PRIVATE emulation/include)
target_link_libraries(cuda_standin_objects PUBLIC pipeshard_cuda_headers absl::strings)
target_compile_definitions(cuda_standin_objects PRIVATE
  HOST_COMPILER="${CMAKE_CXX_COMPILER}" EMULATION_DIR="${CMAKE_CURRENT_SOURCE_DIR}/emulation")
pipeshard_set_options(cuda_standin_objects)

# For $PIPESHARD_CUDA_MODULE.
add_library(cuda_standin MODULE)
target_link_libraries(cuda_standin PRIVATE pipeshard_cuda_host cuda_standin_objects)

# Tests that look inside the back end or the stand-in.
pipeshard_add_test(cuda FOLDERS .
  LIBRARIES pipeshard_cuda_host cuda_standin_objects pipeshard_runtime)

# The real NVRTC on the programs of real models.
pipeshard_add_test(nvrtc FOLDERS nvrtc
  LIBRARIES pipeshard_compiler pipeshard_cuda_headers CUDA::nvrtc nlohmann_json::nlohmann_json)
target_sources(nvrtc_test PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:pipeshard_cuda_host>,INCLUDE,/elementwise/(compiler|source|walk)[.]>")

# The real cuDNN on the graphs of attention. The stand-in has all other calls.
pipeshard_add_test(cudnn FOLDERS cudnn LIBRARIES pipeshard_cuda_host pipeshard_runtime ${cudnn_LIBRARY})
set_source_files_properties(standin/cudnn_graph.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(cudnn_test PRIVATE
  "$<FILTER:$<TARGET_OBJECTS:cuda_standin_objects>,EXCLUDE,/standin/cudnn_graph[.]>")
add_library(idle_driver SHARED cudnn/driver/driver.cc)
set_target_properties(idle_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver CXX_VISIBILITY_PRESET default)
target_link_libraries(cudnn_test PRIVATE idle_driver)
target_link_options(cudnn_test PRIVATE LINKER:--wrap=cudnnBackendSetAttribute,--no-as-needed)
# cuDNN and NVRTC load their own parts by name.
set_property(TEST cudnn PROPERTY ENVIRONMENT_MODIFICATION
  LD_LIBRARY_PATH=path_list_prepend:${CUDAToolkit_LIBRARY_DIR}
  LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:idle_driver>)

pipeshard_finish_tests(LIGHT nvrtc cudnn)
