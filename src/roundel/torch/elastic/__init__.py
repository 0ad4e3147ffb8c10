"""Training state that can be committed, restored and synchronised, and a sampler that resumes."""

from roundel.elastic._run import run
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
