file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(fuzz_targets PUBLIC
  test_models pipeshard_launcher pipeshard_worker pipeshard_worker_proto)
target_compile_definitions(fuzz_targets PRIVATE
  PIPESHARD_CASES_DIR="${PROJECT_SOURCE_DIR}/tests/cases")
pipeshard_set_options(fuzz_targets)
pipeshard_use_precompiled_headers(fuzz_targets pipeshard_headers)

# Other builds only tell clang-tidy how to read the sources.
if(NOT PIPESHARD_SANITIZER STREQUAL "address")
  return()
endif()

# The linker keeps the first copy of a template's code, which should be one that is optimized and
# counts its coverage.
add_executable(fuzzer
  $<TARGET_OBJECTS:pipeshard_base> $<TARGET_OBJECTS:pipeshard_plan>
  $<TARGET_OBJECTS:pipeshard_compiler>)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

# The seeds, and then so many runs, which start from a fixed random seed.
function(pipeshard_add_fuzz_test name runs)
  add_test(NAME fuzz_${name} COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/scripts/fuzz.py
    --program $<TARGET_FILE:fuzzer> --runs ${runs} ${name})
endfunction()
foreach(name safetensors npy text cluster onnx)
  pipeshard_add_fuzz_test(${name} 2000)
endforeach()
foreach(name plan manifest job)
  pipeshard_add_fuzz_test(${name} 200)
endforeach()
pipeshard_add_fuzz_test(kernel 20000)
