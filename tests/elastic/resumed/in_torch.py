import torch
from harness import compare

import roundel.torch as hvd
from roundel.elastic._values import decode, encode
from roundel.torch.elastic import state as handlers

hvd.init()
DATA = torch.linspace(-1, 1, 40 * 18).reshape(40, 2, 3, 3).sin()
LAST = torch.channels_last


class SchedulerHandler(handlers.StateHandler):
    def save(self):
        self.saved = self.value.state_dict()

    def restore(self):
        self.value.load_state_dict(self.saved)

    def sync(self):
        self.value.load_state_dict(hvd.broadcast_object(self.value.state_dict()))


Schedule = torch.optim.lr_scheduler.MultiStepLR
handlers.set_handler_registry([(Schedule, SchedulerHandler), *handlers.get_handler_registry()])


def oddities():
    dtypes = [torch.bfloat16, torch.complex64, torch.bool, torch.float16]
    return [
        *(torch.arange(3.0).to(dtype) for dtype in dtypes),
        torch.tensor([1j]).conj(),
        torch.arange(4)[::2][1:],
        torch.ones(1).expand(2, 3),
        torch.empty(0, 2),
        torch.eye(2).to_sparse(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(1)),
        torch.Size([1, 2]),
        torch.bfloat16,
    ]


def build(seed, width=4):
    torch.manual_seed(seed + hvd.rank())
    model = torch.nn.Sequential(torch.nn.Conv2d(2, width, 2), torch.nn.BatchNorm2d(width))
    model = model.to(memory_format=LAST)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), 0.1), model.named_parameters()
    )
    return hvd.elastic.TorchState(
        model,
        optimizer,
        sampler=hvd.elastic.ElasticSampler(DATA),
        schedule=Schedule(optimizer, [2, 5]),
        step=0,
        odd=None,
    )


def advance(state):
    state.sampler.reset()
    state.optimizer.zero_grad()
    state.model(DATA[list(state.sampler)[:3]]).sin().sum().backward()
    state.optimizer.step()
    state.schedule.step()
    state.sampler.record_batch(state.step, 3)
    if state.step == 0:
        state.odd = oddities()


def weights(state):
    # Running statistics differ between ranks, and rank 0's are the ones that are kept.
    tensors = state.model.parameters() if hvd.rank() else state.model.state_dict().values()
    return [each.detach() for each in tensors]


message = r"model/0.weight is float32\[4, 2, 2, 2\] in the checkpoint, and float32\[5,"
if state := compare(hvd, "torch", build, advance, weights, lambda: build(0, 5), message):
    momentum = state.optimizer.state[state.model[0].weight]["exp_avg"]
    assert momentum.is_contiguous(memory_format=LAST)
    assert repr(state.odd) == repr(oddities())

# PyTorch can't unpickle these, so they can't be attributes, but a model may have them.
document, arrays = encode(torch.arange(3.0).to(torch.float8_e5m2), False)
small = decode(document, {key: raw.data for key, raw in arrays.items()}, False)
assert (small.dtype, small.float().tolist()) == (torch.float8_e5m2, [0, 1, 2])
