"""Horovod's tf.data service, which Roundel lacks."""

raise ImportError(
    "horovod.tensorflow.data, the data service, is not in this release of Roundel. "
    "To split a dataset across ranks, use roundel.shard."
)
