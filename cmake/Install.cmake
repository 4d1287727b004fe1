# What `cmake --install` and CPack deliver. The folders are always bin/ and lib/, since the program,
# the library and the CUDA back end find each other by them wherever the prefix is moved.
include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/pipeshard)
set_target_properties(pipeshard_cli pipeshard_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS pipeshard_cli pipeshard_library EXPORT pipeshard
  RUNTIME DESTINATION bin
  LIBRARY DESTINATION lib
  FILE_SET HEADERS DESTINATION include)
install(EXPORT pipeshard NAMESPACE pipeshard:: FILE pipeshard-targets.cmake
  DESTINATION ${package_folder})

# A program that is written against one release builds with every later one.
write_basic_package_version_file(pipeshard-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/pipeshard-config.cmake ${PROJECT_BINARY_DIR}/pipeshard-config-version.cmake
  DESTINATION ${package_folder})

install(FILES LICENSE README.md CHANGELOG.md CONTRIBUTING.md DESTINATION share/doc/pipeshard)
install(DIRECTORY docs examples DESTINATION share/doc/pipeshard PATTERN __pycache__ EXCLUDE)

if(PIPESHARD_HAS_CUDA)
  set_target_properties(pipeshard_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS pipeshard_cuda LIBRARY DESTINATION lib COMPONENT cuda)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Pipeline- and shard-parallel training and inference")
set(CPACK_PACKAGE_DESCRIPTION "Compiles a model for a mesh of devices, and runs it on workers.")
set(CPACK_PACKAGE_CONTACT "The Pipeshard maintainers")
set(CPACK_PACKAGE_FILE_NAME
  ${PROJECT_NAME}-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
# Without the CUDA back end, whose libraries no Debian package could name.
set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} ${PROJECT_NAME} Unspecified /)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS libabsl-dev)  # The public headers include Abseil's.
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
include(CPack)
