find_package(GTest CONFIG REQUIRED)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

pipeshard_add_precompiled_headers(test_headers MORE gmock/gmock.h gtest/gtest.h)
target_link_libraries(test_headers PRIVATE GTest::gmock)
target_compile_options(test_headers PRIVATE -O0)

# Tests spend their time in the libraries, and compile far faster unoptimized.
function(pipeshard_compile_as_test target)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE GTest::gmock)
  pipeshard_use_precompiled_headers(${target} test_headers)
endfunction()

# A library of SOURCES that several test programs share.
function(pipeshard_add_test_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(${target} PUBLIC ${arg_LIBRARIES})
  pipeshard_set_options(${target})
  pipeshard_compile_as_test(${target})
endfunction()

# A program NAME_test of every source file in FOLDERS, and in or below TREES, but for any
# support.cc, which a test library holds. Linking is slow, so there are few programs.
function(pipeshard_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;TREES;LIBRARIES")
  add_executable(${name}_test)
  foreach(folder IN LISTS arg_FOLDERS arg_TREES)
    if(folder IN_LIST arg_TREES)
      file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
    else()
      file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
    endif()
    list(FILTER sources EXCLUDE REGEX "/support[.]cc$")
    target_sources(${name}_test PRIVATE ${sources})
  endforeach()
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_definitions(${name}_test PRIVATE
    PIPESHARD_CASES_DIR="${PROJECT_SOURCE_DIR}/tests/cases")
  pipeshard_set_options(${name}_test WHOLE)
  pipeshard_compile_as_test(${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

function(pipeshard_add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
endfunction()

# For the tests that the current folder has so far. They may compile programs for a GPU, and they
# fail if their filter matches nothing.
#
# A job's devices spin, and many tests set deadlines, so `ctest --parallel` gives a test two cores.
# Those that are LIGHT compute on one thread, or mostly wait, and get one.
function(pipeshard_finish_tests)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" LIGHT)
  get_directory_property(tests TESTS)
  set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/cache)
  set_property(TEST ${tests} PROPERTY FAIL_REGULAR_EXPRESSION
    "PASSED  . 0 tests" "Ran 0 tests" "(^|\n)0 passed")
  list(REMOVE_ITEM tests ${arg_LIGHT})
  set_property(TEST ${tests} PROPERTY PROCESSORS 2)
endfunction()

pipeshard_add_static_library(strict_transport support/strict_transport.cc)
target_link_libraries(strict_transport PUBLIC pipeshard_runtime)
pipeshard_set_options(strict_transport)

pipeshard_add_test(transport FOLDERS runtime/transport
  LIBRARIES strict_transport pipeshard_worker_proto)
pipeshard_add_test(collectives FOLDERS runtime/collectives LIBRARIES strict_transport)
add_executable(collectives_rank runtime/collectives/program/rank.cc)
target_link_libraries(collectives_rank PRIVATE pipeshard_runtime)
pipeshard_set_options(collectives_rank)
pipeshard_use_precompiled_headers(collectives_rank pipeshard_headers)
target_compile_definitions(collectives_test PRIVATE RANK_PROGRAM="$<TARGET_FILE:collectives_rank>")
add_dependencies(collectives_test collectives_rank)

# ThreadSanitizer gets only the tests above, and not the kernels, which are slow to compile.
if(PIPESHARD_SANITIZER STREQUAL "thread")
  get_target_property(sources pipeshard_runtime SOURCES)
  list(FILTER sources EXCLUDE REGEX "/cpu/kernels/")
  list(APPEND sources ${PROJECT_SOURCE_DIR}/pipeshard/runtime/cpu/kernels/reduction.cc)
  set_property(TARGET pipeshard_runtime
    PROPERTY SOURCES ${sources} ${CMAKE_CURRENT_SOURCE_DIR}/support/no_kernels.cc)
  foreach(library IN ITEMS cluster_proto mesh plan proto worker_proto)
    pipeshard_compile_as_test(pipeshard_${library})
  endforeach()
  pipeshard_finish_tests()
  return()
endif()

pipeshard_add_test_library(test_op_cases SOURCES support/op_cases.cc support/planning.cc
  LIBRARIES pipeshard_compiler)
pipeshard_add_test_library(test_models SOURCES compiler/import/onnx/support.cc
  LIBRARIES pipeshard_compiler)
pipeshard_add_test_library(test_plans
  SOURCES runtime/support/plan_builder.cc runtime/support/plan_parts.cc LIBRARIES pipeshard_plan)

pipeshard_add_test(base TREES base mesh LIBRARIES pipeshard_mesh)
pipeshard_add_test(kernel TREES runtime/cpu
  LIBRARIES pipeshard_compiler pipeshard_runtime hwy::hwy)
pipeshard_add_test(onnx TREES compiler/import compiler/rebuild LIBRARIES test_models)
set(PIPESHARD_ONNX_TESTDATA /usr/share/libonnx-testdata/data CACHE PATH "ONNX's own operator tests")
target_compile_definitions(onnx_test PRIVATE
  ONNX_TESTDATA="${PIPESHARD_ONNX_TESTDATA}" MODELS_PAGE="${PROJECT_SOURCE_DIR}/docs/models.md")
pipeshard_add_test(compiler
  FOLDERS compiler
  TREES compiler/lowering compiler/ops compiler/passes compiler/search compiler/sharding plan
  LIBRARIES test_models test_op_cases test_plans)
add_subdirectory(fuzz)

set(launcher_libraries
  test_plans pipeshard_compiler pipeshard_launcher pipeshard_worker_proto nlohmann_json::nlohmann_json)
set(light_tests base kernel onnx compiler)

# ASan and UBSan get the tests above, and those of the launcher's files. $PIPESHARD_WORKER names the
# program for their jobs.
if(PIPESHARD_SANITIZER)
  pipeshard_add_test(launcher TREES launcher/checkpoint launcher/data launcher/tensors
    LIBRARIES ${launcher_libraries})
  # Their work is little, beside that of compiling them.
  pipeshard_compile_as_test(pipeshard_launcher)
  pipeshard_compile_as_test(pipeshard_worker)
  target_compile_options(pipeshard_worker_proto PRIVATE -O0)
  # These judge hundreds of plans, which takes minutes here, with code that the other tests run too.
  set_property(TEST compiler APPEND PROPERTY ENVIRONMENT
    "GTEST_FILTER=-Seeds/PlannerPropertyTest.*:PlannerProperties.*:Planner.AnyNumberOfDevicesHelps")
  pipeshard_finish_tests(LIGHT ${light_tests})
  return()
endif()

pipeshard_let_load_modules(kernel_test)
pipeshard_add_test(devices FOLDERS runtime/devices LIBRARIES pipeshard_runtime)
pipeshard_let_load_modules(devices_test)
if(PIPESHARD_HAS_CUDA)
  add_subdirectory(runtime/cuda)
  add_test(NAME kernel_on_standin COMMAND kernel_test --gtest_brief=1 --gtest_filter=*/Cuda)
  add_test(NAME devices_on_standin COMMAND devices_test --gtest_brief=1 --gtest_filter=*/Cuda)
  set_tests_properties(kernel_on_standin devices_on_standin PROPERTIES
    ENVIRONMENT PIPESHARD_CUDA_MODULE=$<TARGET_FILE:cuda_standin>)
  # An A100 has no 8-bit products.
  add_test(NAME products_on_sm80
    COMMAND kernel_test --gtest_brief=1 --gtest_filter=*ExactProductTest*/Cuda)
  set_tests_properties(products_on_sm80 PROPERTIES ENVIRONMENT
    "PIPESHARD_CUDA_MODULE=$<TARGET_FILE:cuda_standin>;PIPESHARD_STANDIN_ARCHITECTURE=80")
endif()

pipeshard_add_test(launcher TREES launcher LIBRARIES ${launcher_libraries})
add_dependencies(launcher_test pipeshard_cli)

add_test(NAME cli
  COMMAND Python3::Interpreter -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/cli)
add_library(hung_storage MODULE cli/hung_storage.cc)
target_compile_features(hung_storage PRIVATE cxx_std_20)
set_tests_properties(cli PROPERTIES ENVIRONMENT
  "PIPESHARD=$<TARGET_FILE:pipeshard_cli>;HUNG_STORAGE=$<TARGET_FILE:hung_storage>")

file(GLOB cluster_tests CONFIGURE_DEPENDS cluster/test_*.py)
foreach(source IN LISTS cluster_tests)
  cmake_path(GET source STEM module)
  string(REGEX REPLACE "^test_" "cluster_" name ${module})
  add_test(NAME ${name} COMMAND Python3::Interpreter -m unittest --verbose ${module})
  set_property(TEST ${name} PROPERTY ENVIRONMENT
    PIPESHARD=$<TARGET_FILE:pipeshard_cli> HUNG_STORAGE=$<TARGET_FILE:hung_storage>
    PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}/cli:${CMAKE_CURRENT_SOURCE_DIR}/cluster)
endforeach()

add_test(NAME example_changing_shapes
  COMMAND Python3::Interpreter -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/examples)
set_tests_properties(example_changing_shapes PROPERTIES
  ENVIRONMENT EXAMPLE=$<TARGET_FILE:example_changing_shapes>)

add_test(NAME scripts
  COMMAND Python3::Interpreter -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/scripts)

# A test that needs tests/requirements.txt. The rest are the interpreter's arguments.
function(pipeshard_add_pytorch_test name)
  set(light_tests ${light_tests} ${name} PARENT_SCOPE)
  if(NOT PIPESHARD_PYTHON)
    pipeshard_add_skipped_test(${name} "PIPESHARD_PYTHON is not set")
    return()
  endif()
  add_test(NAME ${name} COMMAND ${PIPESHARD_PYTHON} ${ARGN})
  set_property(TEST ${name} PROPERTY ENVIRONMENT PIPESHARD=$<TARGET_FILE:pipeshard_cli>
    PYTHONPATH=${PROJECT_BINARY_DIR}/python HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1)
endfunction()
pipeshard_add_pytorch_test(export -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/export)
pipeshard_add_pytorch_test(python -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/python)
pipeshard_add_pytorch_test(distributed -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/distributed)
set_property(TEST distributed APPEND PROPERTY ENVIRONMENT_MODIFICATION
  PYTHONPATH=path_list_append:${CMAKE_CURRENT_SOURCE_DIR}/cli
  PYTHONPATH=path_list_append:${CMAKE_CURRENT_SOURCE_DIR}/cluster)
pipeshard_add_pytorch_test(pytorch_suite ${CMAKE_CURRENT_SOURCE_DIR}/distributed/pytorch_suite.py
  test_all_gather_coalesced_simple test_sparse_all_reduce_sum test_DistributedDataParallelCPU*)
pipeshard_add_pytorch_test(python_on_clusters ${CMAKE_CURRENT_SOURCE_DIR}/cluster/from_python.py)
set_property(TEST python_on_clusters APPEND PROPERTY ENVIRONMENT_MODIFICATION
  PYTHONPATH=path_list_append:${CMAKE_CURRENT_SOURCE_DIR}/cli
  HUNG_STORAGE=set:$<TARGET_FILE:hung_storage>)
set(check_zoo ${CMAKE_CURRENT_SOURCE_DIR}/python/zoo/check.py)
pipeshard_add_pytorch_test(zoo_habits ${check_zoo} habits)
pipeshard_add_pytorch_test(zoo_coupled ${check_zoo} coupled)
pipeshard_add_pytorch_test(zoo_muon ${check_zoo} muon)
pipeshard_add_pytorch_test(zoo_context ${check_zoo} context
  causal/gemma2 causal/lfm2 masked/modernbert packed_documents --layout context)
pipeshard_add_pytorch_test(zoo_experts ${check_zoo} experts
  causal/deepseek_v3 causal/gpt_oss balance_loss --layout expert)
pipeshard_add_pytorch_test(operator_samples ${CMAKE_CURRENT_SOURCE_DIR}/python/operator_samples.py
  --layout split as_strided cdist nansum scatter_reduce nn.functional.conv3d nn.functional.max_pool3d)
pipeshard_add_pytorch_test(zoo_pipelines ${check_zoo} models
  causal/llama causal/bloom masked/deberta-v2 translate/umt5 image/swin --layout pipeline)
pipeshard_add_pytorch_test(zoo_shards ${check_zoo} models
  causal/gemma2 causal/gpt2 classify/distilbert speech/whisper image/convnext --layout tensor)

if(PIPESHARD_INSTALL)
  add_test(NAME install COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/scripts/check_install.py
    --build ${PROJECT_BINARY_DIR} --only install)
endif()

set(check_cases ${CMAKE_CURRENT_SOURCE_DIR}/cases/check.py $<TARGET_FILE:pipeshard_cli>)
add_test(NAME cases COMMAND Python3::Interpreter ${check_cases} --suite first)
foreach(suite sharded schedules models infer)
  add_test(NAME cases_${suite} COMMAND Python3::Interpreter ${check_cases} --suite ${suite})
endforeach()
add_test(NAME released COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/released/check.py
  $<TARGET_FILE:pipeshard_cli>)
add_test(NAME cases_frozen COMMAND Python3::Interpreter ${check_cases} --case gpt2_frozen)

# A test of whole jobs on the stand-in for NVIDIA's libraries.
function(pipeshard_add_standin_test name)
  if(NOT PIPESHARD_HAS_CUDA)
    pipeshard_add_skipped_test(${name} "there is no CUDA back end")
    return()
  endif()
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "PIPESHARD=$<TARGET_FILE:pipeshard_cli>;PIPESHARD_CUDA_MODULE=$<TARGET_FILE:cuda_standin>")
endfunction()
if(PIPESHARD_HAS_CUDA)
  pipeshard_add_pytorch_test(zoo_on_standin ${check_zoo} models causal/llama --layout pipeline
    --device cuda)
  set_property(TEST zoo_on_standin APPEND PROPERTY ENVIRONMENT
    PIPESHARD_CUDA_MODULE=$<TARGET_FILE:cuda_standin>)
endif()
pipeshard_add_standin_test(cli_on_standin
  Python3::Interpreter -m unittest discover -s ${CMAKE_CURRENT_SOURCE_DIR}/cli -p cuda_*.py)
pipeshard_add_standin_test(launcher_on_standin launcher_test --gtest_filter=*OnGpus*)
pipeshard_add_standin_test(cases_on_standin Python3::Interpreter ${check_cases} --device cuda
  --case tangle llama_padded resnet --layout "--mesh 2x2 --stages 2 --shard tensor --microbatches 2")
pipeshard_add_standin_test(paths_on_standin Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cases/check_gpu_paths.py $<TARGET_FILE:pipeshard_cli> --without)
pipeshard_add_standin_test(cases_infer_on_standin Python3::Interpreter ${check_cases} --device cuda
  --suite infer --case bert)

# It starts no gRPC threads, so it can count allocations.
pipeshard_add_test(runtime FOLDERS runtime runtime/executor LIBRARIES test_plans strict_transport)
pipeshard_add_test(worker FOLDERS worker LIBRARIES test_plans pipeshard_worker pipeshard_worker_proto)
pipeshard_add_test(training FOLDERS training
  LIBRARIES test_op_cases test_models pipeshard_launcher strict_transport pipeshard_worker_proto)
add_dependencies(training_test pipeshard_cli)

pipeshard_finish_tests(LIGHT ${light_tests} install scripts)
