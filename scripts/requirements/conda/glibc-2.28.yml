# `make wheel` and the extra `platforms` build for an old glibc with this compiler.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-64=12
  - sysroot_linux-64=2.28
