# The lint checks the JavaScript of the report's page with Biome.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - biome=2.4
