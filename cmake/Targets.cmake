# Helpers that give every target of the project the same settings.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(PIPESHARD_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)

# The flags in which a precompiled header and its users must agree.
function(pipeshard_set_language target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set(flags -pthread -fopenmp-simd -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
  # The static libraries also make up the shared one. Nothing replaces its functions, so they inline.
  if(NOT PIPESHARD_SANITIZER)
    list(APPEND flags -fPIC -fno-semantic-interposition)
  endif()
  target_compile_options(${target} PRIVATE ${flags})
endfunction()

# A target that precompiles the libraries' headers which most units include, and MORE.
function(pipeshard_add_precompiled_headers target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "MORE")
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${target} OBJECT ${source})
  pipeshard_set_language(${target})
  target_link_libraries(${target} PRIVATE absl::statusor protobuf::libprotobuf)
  set(headers algorithm array atomic chrono cmath condition_variable deque filesystem functional map
    memory mutex numeric optional random set string thread vector
    absl/status/statusor.h absl/strings/str_cat.h absl/strings/str_format.h absl/strings/str_join.h
    absl/strings/str_split.h absl/types/span.h
    google/protobuf/extension_set.h google/protobuf/generated_message_reflection.h
    google/protobuf/message.h google/protobuf/unknown_field_set.h ${arg_MORE})
  list(TRANSFORM headers REPLACE "(.+)" "<\\1>")
  target_precompile_headers(${target} PRIVATE ${headers})
  # Or ccache would keep no result that depends on them.
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

function(pipeshard_use_precompiled_headers target headers)
  set_property(TARGET ${target} PROPERTY PRECOMPILE_HEADERS_REUSE_FROM ${headers})
  add_dependencies(${target} ${headers})
endfunction()

function(pipeshard_add_static_library target)
  add_library(${target} STATIC ${ARGN})
  pipeshard_set_language(${target})
  pipeshard_use_precompiled_headers(${target} pipeshard_headers)
endfunction()

# Compiles the sources of each folder as one unit. Most of a file's cost is the headers that it
# shares with its neighbours, for the compiler and for clang-tidy alike.
# With WHOLE, a unit also has the subfolders of a layer.
function(pipeshard_compile_by_folder target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WHOLE" "" "")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # It takes every included file for a header, which other units could include too.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "[.]cc$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    if(arg_WHOLE)
      string(REGEX MATCH "^[^/]+/[^/]+" folder ${folder})
    endif()
    # Highway includes such a file again for each instruction set.
    file(STRINGS ${source} includes_itself REGEX "^#define HWY_TARGET_INCLUDE" LIMIT_COUNT 1)
    if(NOT includes_itself)
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

function(pipeshard_set_options target)
  pipeshard_compile_by_folder(${target} ${ARGN})
  pipeshard_set_language(${target})
  # Designated initializers leave fields at their defaults on purpose.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
  if(PIPESHARD_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()

# Hides all symbols of a shared library but those whose names its public headers have.
function(pipeshard_export_public_names target)
  get_target_property(headers ${target} HEADER_SET)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
  set(names operator)
  foreach(header IN LISTS headers)
    file(READ ${header} code)
    string(REGEX REPLACE "//[^\n]*|friend [^;]*;|class [A-Za-z]+;" "" code "${code}")
    string(REGEX MATCHALL "(class|struct) [A-Z][A-Za-z0-9]*|[A-Z][A-Za-z0-9]*[(]" found "${code}")
    list(TRANSFORM found REPLACE "^[a-z]+ |[(]$" "")
    if(code MATCHES "namespace pipeshard::([a-z]+) {")
      list(TRANSFORM found PREPEND ${CMAKE_MATCH_1}::)
    endif()
    list(APPEND names ${found})
  endforeach()
  list(REMOVE_DUPLICATES names)
  list(JOIN names "[!A-Za-z0-9]*;\n  pipeshard::" patterns)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT
    "{ global: extern \"C++\" {\n  pipeshard::@patterns@[!A-Za-z0-9]*;\n}; local: *; };\n")
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()

# A library pipeshard_NAME of every source file in FOLDER and below it, but for cuda/.
function(pipeshard_add_library name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/pipeshard/runtime/cuda/")
  pipeshard_add_static_library(pipeshard_${name} ${sources})
  target_include_directories(pipeshard_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(pipeshard_${name} ${ARGN})
  pipeshard_set_options(pipeshard_${name})
  pipeshard_guide_fuzzers(pipeshard_${name})
endfunction()

# A library pipeshard_NAME of the code generated from pipeshard/proto/FILE.proto, for each of FILES.
function(pipeshard_add_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GRPC" "" "FILES")
  pipeshard_add_static_library(pipeshard_${name})
  file(GLOB all_protos ${PROJECT_SOURCE_DIR}/pipeshard/proto/*.proto)
  file(MAKE_DIRECTORY ${PIPESHARD_GENERATED_DIR})
  foreach(file IN LISTS arg_FILES)
    set(stem ${PIPESHARD_GENERATED_DIR}/pipeshard/proto/${file})
    set(outputs ${stem}.pb.cc ${stem}.pb.h)
    set(flags --cpp_out=${PIPESHARD_GENERATED_DIR})
    if(arg_GRPC)
      list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
      list(APPEND flags --grpc_out=${PIPESHARD_GENERATED_DIR}
           --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    endif()
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} ${flags}
              ${PROJECT_SOURCE_DIR}/pipeshard/proto/${file}.proto
      DEPENDS ${all_protos}
      VERBATIM)
    target_sources(pipeshard_${name} PRIVATE ${outputs})
  endforeach()
  pipeshard_spare_generated_code(pipeshard_${name})
  target_include_directories(pipeshard_${name} SYSTEM PUBLIC ${PIPESHARD_GENERATED_DIR})
  target_link_libraries(pipeshard_${name} PUBLIC protobuf::libprotobuf)
  if(arg_GRPC)
    target_link_libraries(pipeshard_${name} PUBLIC gRPC::grpc++)
  endif()
endfunction()
