# The oldest supported frameworks, as CPU builds. TensorFlow 2.15 has none for a newer Python.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.1.*=cpu*
  - tensorflow=2.15.*=cpu*
  - numpy<2
  - cloudpickle
  - hypothesis
  - pip
  - pytest
  - pytest-timeout
  - safetensors
  - scikit-learn
