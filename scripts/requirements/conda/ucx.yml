# A test runs UCX, which hooks CUDA's allocation calls too.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ucx=1.22
