# A test checks how a Go program ends under Spillway.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - go-nocgo=1.25
