# The tests of llama.cpp need these, which are installed without their dependencies.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=7700=cuda130*
  - libstdcxx
  - libgcc
  - libgomp
  - cuda-cuobjdump
