"""A sampler that deals out what is left of an epoch."""

import itertools
import random
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from roundel.core.basics import rank, size

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Gives each rank equally many of the epoch's unprocessed indices, repeating a few if it must.

    Call `record_batch` after each batch and `set_epoch` at the end of each epoch. In a
    `TorchState`, a restored sampler then leaves out what had been processed by the last commit.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Starts over with the whole data set, in that epoch's order."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has processed `batch_size` more samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self.processed_num = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the unprocessed indices to the ranks that the job has now."""
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.rank, self.num_replicas = rank(), size()
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        padded = itertools.cycle(self.remaining_indices)
        self.indices = list(itertools.islice(padded, self.rank, self.total_size, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
