"""Horovod on Spark, which Roundel lacks."""

raise ImportError(
    "horovod.spark is not in this release of Roundel. Start jobs with horovodrun or horovod.run."
)
