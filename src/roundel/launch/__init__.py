"""Starts the ranks of a job, carries their output, and ends them."""

from roundel.launch.environment import get_env_rank_and_size
from roundel.launch.function import run

__all__ = ["get_env_rank_and_size", "run"]
