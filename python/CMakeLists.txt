# The Python package. pip builds it through scikit-build-core. Any other build leaves it, ready to
# import, in python/ of the build folder.
if(NOT SKBUILD)
  # What was found for another Python must not be taken for this one's.
  get_cmake_property(cached CACHE_VARIABLES)
  list(FILTER cached INCLUDE REGEX "^_?Python_|^nanobind_DIR$")
  foreach(variable IN LISTS cached)
    unset(${variable} CACHE)
  endforeach()
  set(Python_EXECUTABLE ${PIPESHARD_PYTHON})
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cc)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE pipeshard_flags pipeshard_runtime)
# Other packages have their own copies of protobuf and Abseil.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
pipeshard_set_options(_core)
add_dependencies(_core pipeshard_cli)

if(SKBUILD)
  set_target_properties(_core pipeshard_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  set_target_properties(pipeshard_library PROPERTIES EXCLUDE_FROM_ALL ON)
  install(PROGRAMS bin/pipeshard DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(TARGETS _core LIBRARY DESTINATION pipeshard)
  install(TARGETS pipeshard_cli RUNTIME DESTINATION pipeshard/bin)
  if(PIPESHARD_HAS_CUDA)
    set_target_properties(pipeshard_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS pipeshard_cuda LIBRARY DESTINATION pipeshard/lib)
  endif()
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/pipeshard)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/pipeshard pipeshard/*)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/pipeshard/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
