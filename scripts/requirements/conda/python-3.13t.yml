# The tests of Python's stack frames run on this free-threaded build of CPython, which has no GIL.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python-freethreading=3.13
