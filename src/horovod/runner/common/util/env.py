"""A rank's place, as its launcher's variables give it."""

from roundel.launch import get_env_rank_and_size

__all__ = ["get_env_rank_and_size"]
