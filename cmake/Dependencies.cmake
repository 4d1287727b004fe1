# A conda environment's compiler goes with that environment's libraries, and not with the system's.
set(conda_prefix "$ENV{CONDA_PREFIX}")
cmake_path(IS_PREFIX conda_prefix "${CMAKE_CXX_COMPILER}" uses_conda)
if(conda_prefix AND uses_conda)
  list(PREPEND CMAKE_PREFIX_PATH ${conda_prefix})
endif()

pipeshard_require_files(
  absl/status/statusor.h=libabsl-dev CLI/CLI.hpp=libcli11-dev dnnl.hpp=libdnnl-dev
  google/protobuf/message.h=libprotobuf-dev grpc_cpp_plugin=protobuf-compiler-grpc
  grpcpp/grpcpp.h=libgrpc++-dev hwy/highway.h=libhwy-dev nlohmann/json.hpp=nlohmann-json3-dev
  openssl/evp.h=libssl-dev pkg-config=pkg-config protoc=protobuf-compiler re2/re2.h=libre2-dev
  ucp/api/ucp.h=libucx-dev xxhash.h=libxxhash-dev)

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(absl CONFIG REQUIRED)
# Debian 12 lacks protobuf's own package, which later versions need.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
# pkg_check_modules caches this below, and gRPC would then not define its own target for RE2.
unset(re2_FOUND CACHE)
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(ucx REQUIRED IMPORTED_TARGET ucx)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)
