# The flags of PIPESHARD_SANITIZER. "address" includes UBSan, the libraries' own checks of indices,
# and the counters that guide the fuzzers.

if(PIPESHARD_SANITIZER STREQUAL "address")
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "PIPESHARD_SANITIZER=address needs Clang, for libFuzzer")
  endif()
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -Wno-pass-failed
    -fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/sanitizer_ignorelist.txt)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
elseif(PIPESHARD_SANITIZER STREQUAL "thread")
  add_compile_options(-fsanitize=thread -fno-sanitize-recover=all)
  add_link_options(-fsanitize=thread)
elseif(PIPESHARD_SANITIZER)
  message(FATAL_ERROR "PIPESHARD_SANITIZER is address or thread, not ${PIPESHARD_SANITIZER}")
endif()

function(pipeshard_guide_fuzzers target)
  if(NOT PIPESHARD_SANITIZER STREQUAL "address")
    return()
  endif()
  target_compile_options(${target} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  # Tracing comparisons is slow, and pays only where input is mutated as bytes.
  if(target MATCHES "^pipeshard_(base|mesh|launcher)$")
    target_compile_options(${target} PRIVATE -fsanitize-coverage=trace-cmp)
  endif()
endfunction()

function(pipeshard_spare_generated_code target)
  if(PIPESHARD_SANITIZER STREQUAL "address")
    target_compile_options(${target} PRIVATE -fno-sanitize=all)
    set_property(TARGET ${target} PROPERTY DISABLE_PRECOMPILE_HEADERS ON)
  endif()
endfunction()
