# The host's code is apart from the kernels, since the tests link it to a stand-in for the libraries.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cc)
add_library(pipeshard_cuda_host OBJECT ${host_sources})
target_link_libraries(pipeshard_cuda_host PUBLIC
  pipeshard_cuda_headers absl::statusor absl::str_format protobuf::libprotobuf PkgConfig::xxhash)
add_dependencies(pipeshard_cuda_host pipeshard_proto)
pipeshard_set_options(pipeshard_cuda_host)
pipeshard_use_precompiled_headers(pipeshard_cuda_host pipeshard_headers)
# A test links these without the rest.
set_source_files_properties(kernels/elementwise/compiler.cc kernels/elementwise/source.cc
  kernels/elementwise/walk.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS *.cu)
add_library(pipeshard_cuda MODULE ${kernel_sources})
target_link_libraries(pipeshard_cuda PRIVATE
  pipeshard_cuda_host CUDA::cudart CUDA::cublasLt CUDA::nvrtc ${nccl_LIBRARY} ${cudnn_LIBRARY})
target_compile_options(pipeshard_cuda PRIVATE -std=c++20 --expt-relaxed-constexpr
  $<$<BOOL:${PIPESHARD_WARNINGS_AS_ERRORS}>:--Werror=all-warnings>)
