"""Horovod on Ray, which Roundel lacks."""

raise ImportError(
    "horovod.ray is not in this release of Roundel. Start jobs with horovodrun or horovod.run."
)
