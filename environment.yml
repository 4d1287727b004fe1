# What the build and the tests need, from conda-forge. See docs/install.md.
name: pipeshard
channels:
  - conda-forge
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake >=3.25
  - ninja
  - make
  - ccache
  - pkg-config
  - python >=3.11
  - pip
  - libgrpc
  - libprotobuf
  - libabseil
  - onednn >=3 *omp*
  - libhwy
  - cli11
  - nlohmann_json
  - xxhash
  - re2
  - ucx
  - openssl
  - gtest
  - gmock
variables:
  # UCX's default way to watch mmap takes half a second at the start of each process.
  UCX_MEM_MMAP_HOOK_MODE: reloc
