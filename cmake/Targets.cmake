# Helpers that give every target of the project the same settings.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(PIPESHARD_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)

# The static libraries also make up the shared one. Nothing replaces its functions, so they inline.
function(pipeshard_add_static_library target)
  add_library(${target} STATIC ${ARGN})
  if(NOT PIPESHARD_SANITIZER)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_compile_options(${target} PRIVATE -fno-semantic-interposition)
  endif()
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
      string(REGEX MATCH "^[^/]+/[^/]+(/support|/import)?" folder ${folder})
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
  target_compile_options(${target} PRIVATE -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
  target_compile_features(${target} PUBLIC cxx_std_20)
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
  target_compile_features(pipeshard_${name} PUBLIC cxx_std_20)
  target_include_directories(pipeshard_${name} SYSTEM PUBLIC ${PIPESHARD_GENERATED_DIR})
  target_link_libraries(pipeshard_${name} PUBLIC protobuf::libprotobuf)
  if(arg_GRPC)
    target_link_libraries(pipeshard_${name} PUBLIC gRPC::grpc++)
  endif()
endfunction()
