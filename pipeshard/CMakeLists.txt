# One target for each folder. scripts/check_includes.py holds the includes to the same table.

pipeshard_add_precompiled_headers(pipeshard_headers)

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
  PRIVATE pipeshard_worker_proto DNNL::dnnl hwy::hwy $<LINK_ONLY:OpenMP::OpenMP_CXX>
    PkgConfig::ucx Threads::Threads ${CMAKE_DL_LIBS})
if(PIPESHARD_HAS_CUDA)
  add_subdirectory(runtime/cuda)
endif()

pipeshard_add_library(worker worker
  PUBLIC pipeshard_runtime
  PRIVATE pipeshard_worker_proto gRPC::grpc++_reflection)

pipeshard_add_library(launcher launcher
  PUBLIC pipeshard_plan pipeshard_rpc
  PRIVATE pipeshard_worker_proto nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# The Python package shares these two with the program.
pipeshard_add_library(cli_common cli/common PUBLIC pipeshard_compiler pipeshard_launcher)
set(flag_sources cli/credential_flags.cc cli/flags.cc cli/job_flags.cc)
add_library(pipeshard_flags STATIC ${flag_sources})
target_link_libraries(pipeshard_flags PUBLIC pipeshard_cli_common CLI11::CLI11)

set(main_sources cli/main.cc cli/train/resumed_flags.cc cli/usage.cc)
add_library(pipeshard_main STATIC ${main_sources})
target_link_libraries(pipeshard_main PUBLIC
  pipeshard_flags pipeshard_worker nlohmann_json::nlohmann_json)
target_compile_definitions(pipeshard_main PRIVATE PIPESHARD_VERSION="${PROJECT_VERSION}")

# The flags are parsed once, and CLI11 compiles far faster unoptimized.
foreach(target pipeshard_flags pipeshard_main)
  target_compile_options(${target} PRIVATE -O0)
  pipeshard_set_options(${target} WHOLE)
endforeach()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cli/*.cc)
list(REMOVE_ITEM cli_sources ${flag_sources} ${main_sources})
list(FILTER cli_sources EXCLUDE REGEX "^cli/common/")
add_executable(pipeshard_cli ${cli_sources})
set_target_properties(pipeshard_cli PROPERTIES OUTPUT_NAME pipeshard EXPORT_NAME program)
add_executable(pipeshard::program ALIAS pipeshard_cli)
target_link_libraries(pipeshard_cli PRIVATE pipeshard_main)
pipeshard_set_options(pipeshard_cli)
pipeshard_use_precompiled_headers(pipeshard_cli pipeshard_headers)
pipeshard_let_load_modules(pipeshard_cli)

# What users link. It is shared so that it knows where it lies, and with that where the program does.
add_library(pipeshard_library SHARED)
add_library(pipeshard::pipeshard ALIAS pipeshard_library)
# The public headers. Each is a promise.
target_sources(pipeshard_library PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES
  base/credentials.h base/dtype.h base/reduce_op.h base/shape.h base/status.h base/tensor.h
  base/transport_kind.h
  mesh/cluster.h mesh/cluster_file.h mesh/virtual_mesh.h
  plan/plan.h
  compiler/compile.h compiler/gpt.h compiler/graph.h compiler/image_ops.h compiler/onnx.h
  compiler/llama.h compiler/ops.h
  runtime/collectives.h
  launcher/job.h launcher/job_communicator.h launcher/saved_type.h launcher/workers.h)
set_target_properties(pipeshard_library PROPERTIES
  OUTPUT_NAME pipeshard EXPORT_NAME pipeshard LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,pipeshard_base,pipeshard_mesh,pipeshard_plan,\
pipeshard_compiler,pipeshard_runtime,pipeshard_launcher")
target_compile_features(pipeshard_library PUBLIC cxx_std_20)
target_link_libraries(pipeshard_library
  PUBLIC absl::function_ref absl::span absl::status absl::statusor absl::strings
  PRIVATE pipeshard_compiler pipeshard_launcher pipeshard_runtime)
target_link_options(pipeshard_library PRIVATE LINKER:--no-undefined)
pipeshard_export_public_names(pipeshard_library)
add_dependencies(pipeshard_library pipeshard_cli)

# The program, the library, and the CUDA back end where there is a toolkit.
add_custom_target(pipeshard_product)
add_dependencies(pipeshard_product pipeshard_cli pipeshard_library)
if(PIPESHARD_HAS_CUDA)
  add_dependencies(pipeshard_product pipeshard_cuda)
endif()
