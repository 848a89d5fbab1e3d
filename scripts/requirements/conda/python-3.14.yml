# The tests of Python's stack frames run on this version of CPython.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
