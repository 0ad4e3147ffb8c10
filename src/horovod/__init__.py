"""Horovod's names for Roundel's modules, so that its scripts run unchanged. Loads no framework."""

from horovod.runner import run

__all__ = ["run"]
__version__ = "0.28.1"
