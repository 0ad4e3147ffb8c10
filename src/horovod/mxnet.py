"""Horovod's MXNet binding, which Roundel lacks."""

raise ImportError(
    "horovod.mxnet is not in this release of Roundel, which supports TensorFlow, Keras, PyTorch "
    "and JAX."
)
