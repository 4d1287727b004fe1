# Names all packages that a build lacks at once. find_package would stop at the first, and ask for a
# file that says nothing of how to get it.

function(pipeshard_stop_for_packages)
  list(REMOVE_DUPLICATES ARGN)
  list(JOIN ARGN " " packages)
  message(FATAL_ERROR "Pipeshard's build needs packages that are missing. On Debian or Ubuntu:\n"
    "  sudo apt-get install ${packages}\n"
    "Without root, or on another system, build in this environment:\n"
    "  conda env create -f environment.yml && conda activate pipeshard\n")
endfunction()

function(pipeshard_require_compiler)
  find_program(compiler NAMES c++ g++ clang++ NO_CACHE)
  if(NOT compiler AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
    pipeshard_stop_for_packages(g++)
  endif()
endfunction()

# Each argument is FILE=PACKAGE, with a header or a program of that Debian package.
function(pipeshard_require_files)
  foreach(entry IN LISTS ARGN)
    string(REGEX MATCH "(.+)=(.+)" entry ${entry})
    set(file ${CMAKE_MATCH_1})
    set(package ${CMAKE_MATCH_2})
    unset(found)
    if(file MATCHES "[.]h(pp)?$")
      find_path(found ${file} NO_CACHE)
    else()
      find_program(found ${file} NO_CACHE)
    endif()
    if(NOT found)
      list(APPEND missing ${package})
    endif()
  endforeach()
  if("libdnnl-dev" IN_LIST missing)
    list(APPEND missing ocl-icd-opencl-dev)  # Its CMake file needs this, and does not bring it.
  endif()
  if(missing)
    pipeshard_stop_for_packages(${missing})
  endif()
endfunction()
