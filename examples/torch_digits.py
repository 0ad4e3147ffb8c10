"""Trains a small CNN on scikit-learn's handwritten digits.

roundel run -np 2 python examples/torch_digits.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import roundel.torch as hvd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--batch-size", type=int, default=32, help="images per rank and step")
args = parser.parse_args()

hvd.init()
device = hvd.use_device()
torch.manual_seed(hvd.rank())

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
labels = torch.tensor(digits.target, device=device)
held_out = torch.arange(len(images)) % 5 == 0
training_set = TensorDataset(images[~held_out], labels[~held_out])
sampler = DistributedSampler(training_set, num_replicas=hvd.size(), rank=hvd.rank())
batches = DataLoader(training_set, args.batch_size, sampler=sampler)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    hvd.SyncBatchNorm(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(32 * 4 * 4, 10),
).to(device)
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), model.named_parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(batches))
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    total_loss = torch.zeros((), device=device)
    for batch, targets in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
        schedule.step()
        total_loss += loss.detach()
    mean_loss = hvd.allreduce(total_loss / len(batches), name="loss")
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {mean_loss:.3f}")

# Each rank scores its own part of the held-out images.
model.eval()
mine = slice(hvd.rank(), None, hvd.size())
with torch.no_grad():
    is_right = model(images[held_out][mine]).argmax(1) == labels[held_out][mine]
accuracy = hvd.allgather(is_right).float().mean()
if hvd.rank() == 0:
    print(f"test accuracy {accuracy:.2f}")
