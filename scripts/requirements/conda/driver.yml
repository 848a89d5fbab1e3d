# Some tests load NVIDIA's own libcuda.so.1, which needs no GPU for that.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-compat=13.2
