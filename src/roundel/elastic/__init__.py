"""Training state that can be committed, restored and synchronised. Needs no framework.

A job keeps its size in this release, so a lost rank ends it. Started again with the same
checkpoint folder, it resumes.
"""

from roundel.elastic._run import run_fn
from roundel.elastic._state import ObjectState, State

__all__ = ["ObjectState", "State", "run_fn"]
