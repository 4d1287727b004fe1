# An example with a PATTERN is also a test, which passes if the program prints what that matches.
function(pipeshard_add_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PATTERN "")
  add_executable(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE pipeshard::pipeshard)
  pipeshard_set_options(example_${name})
  if(arg_PATTERN)
    add_test(NAME example_${name} COMMAND example_${name})
    set_tests_properties(example_${name} PROPERTIES PASS_REGULAR_EXPRESSION ${arg_PATTERN})
  endif()
endfunction()

pipeshard_add_example(meshes PATTERN "slice: +host 1: 6 7\n.*4,5.,.6,7")
pipeshard_add_example(train PATTERN "step 300: loss 0[.]00")
pipeshard_add_example(collectives PATTERN "mean gradient: 2.5 25\n.*group: rank 0, rank 2")
pipeshard_add_example(changing_shapes)  # tests/examples kills one of its workers.
