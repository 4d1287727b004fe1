# One target for each folder. scripts/check_includes.py holds the includes to the same table.

pipeshard_add_library(base base
  PUBLIC absl::span absl::status absl::statusor absl::str_format absl::strings
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxhash)

pipeshard_add_proto_library(proto FILES checkpoint collective kernel plan onnx)
pipeshard_add_proto_library(cluster_proto FILES cluster)
pipeshard_add_proto_library(worker_proto GRPC FILES rendezvous worker)
target_link_libraries(pipeshard_worker_proto PUBLIC pipeshard_proto)

pipeshard_add_library(rpc rpc PUBLIC pipeshard_base PRIVATE gRPC::grpc++ OpenSSL::Crypto)
set_source_files_properties(rpc/version.cc PROPERTIES
  COMPILE_DEFINITIONS PIPESHARD_VERSION="${PROJECT_VERSION}")

pipeshard_add_library(mesh mesh PUBLIC pipeshard_base PRIVATE pipeshard_cluster_proto)

pipeshard_add_library(plan plan
  PUBLIC pipeshard_mesh pipeshard_proto
  PRIVATE absl::flat_hash_map absl::flat_hash_set nlohmann_json::nlohmann_json)

pipeshard_add_library(compiler compiler PUBLIC pipeshard_plan PRIVATE PkgConfig::re2)

pipeshard_add_library(runtime runtime
  PUBLIC pipeshard_plan pipeshard_rpc
  PRIVATE pipeshard_worker_proto DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX PkgConfig::ucx
    Threads::Threads ${CMAKE_DL_LIBS})
if(PIPESHARD_HAS_CUDA)
  add_subdirectory(runtime/cuda)
endif()

pipeshard_add_library(worker worker
  PUBLIC pipeshard_runtime
  PRIVATE pipeshard_worker_proto gRPC::grpc++_reflection)

pipeshard_add_library(launcher launcher
  PUBLIC pipeshard_plan pipeshard_rpc
  PRIVATE pipeshard_worker_proto nlohmann_json::nlohmann_json Threads::Threads)
# A path and not a target: the program links this library.
set_source_files_properties(launcher/local_workers.cc PROPERTIES COMPILE_DEFINITIONS
  PIPESHARD_WORKER_PROGRAM="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/pipeshard")

file(GLOB cli_sources CONFIGURE_DEPENDS launcher/cli/*.cc)
add_executable(pipeshard_cli ${cli_sources})
set_target_properties(pipeshard_cli PROPERTIES OUTPUT_NAME pipeshard)
target_link_libraries(pipeshard_cli PRIVATE
  pipeshard_compiler pipeshard_launcher pipeshard_worker CLI11::CLI11 nlohmann_json::nlohmann_json)
pipeshard_set_options(pipeshard_cli)
pipeshard_let_load_modules(pipeshard_cli)
# The flags are parsed once, and CLI11 compiles far faster unoptimized.
set_source_files_properties(launcher/cli/credential_flags.cc launcher/cli/flags.cc
  launcher/cli/main.cc PROPERTIES
  COMPILE_DEFINITIONS PIPESHARD_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0)

# The program, and its CUDA back end where there is a toolkit.
add_custom_target(pipeshard_product)
add_dependencies(pipeshard_product pipeshard_cli)
if(PIPESHARD_HAS_CUDA)
  add_dependencies(pipeshard_product pipeshard_cuda)
endif()
