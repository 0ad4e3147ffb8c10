"""Starting a job from Python."""

from roundel.launch import run

__all__ = ["run"]
