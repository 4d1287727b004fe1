# Each example is also a test, which passes if the program prints what PATTERN matches.
function(pipeshard_add_example name pattern)
  add_executable(example_${name} ${name}.cc)
  target_link_libraries(example_${name} PRIVATE pipeshard::pipeshard)
  pipeshard_set_options(example_${name})
  add_test(NAME example_${name} COMMAND example_${name})
  set_tests_properties(example_${name} PROPERTIES PASS_REGULAR_EXPRESSION ${pattern})
endfunction()

pipeshard_add_example(meshes "slice: +host 1: 6 7\n.*4,5.,.6,7")
pipeshard_add_example(train "step 300: loss 0[.]00")
pipeshard_add_example(collectives "mean gradient: 2.5 25\n.*group: rank 0, rank 2")
