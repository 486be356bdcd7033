"""What must hold for a subscriber whose model is on a GPU."""

import contextlib
import tempfile
from unittest import mock

import torch

import tensorpost as tp
from tensorpost.arrays.staging import Ring
from tensorpost.testing import assert_same
from tests.gpu.checks import on_cpu


@contextlib.contextmanager
def counted_bus():
    """Yields the sizes of all copies between the host and a device, which pass through a ring."""
    sizes, read, write = [], Ring.read, Ring.write

    def counted_read(ring, size, *rest):
        sizes.append(size)
        return read(ring, size, *rest)

    def counted_write(ring, data, *rest):
        sizes.append(len(data))
        return write(ring, data, *rest)

    with mock.patch.multiple(Ring, read=counted_read, write=counted_write):
        yield sizes


def staged_like(tensor, device):
    """On the CPU, a tensor with gaps stands in for a device's: it takes the same path."""
    if torch.device(device).type != "cpu":
        return torch.zeros_like(tensor, device=device)
    return torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)[..., 0]


def step(weights, generator):
    """Changes 2.4 % of the elements, of all but the frozen tensor."""
    for name in ("up", "down"):
        words = weights[name].view(torch.int16)
        words += torch.rand(words.shape, generator=generator) < 0.024


def a_version_is_applied_and_checked_on_the_device(device):
    generator = torch.Generator().manual_seed(0)
    shapes = {"up": (1100, 1024), "down": (512, 1031), "frozen": (300, 1000)}
    trainer = {k: torch.randn(s, generator=generator).bfloat16() for k, s in shapes.items()}
    worker = {name: staged_like(tensor, device) for name, tensor in trainer.items()}
    nbytes = sum(tensor.nbytes for tensor in trainer.values())
    with tempfile.TemporaryDirectory() as folder:
        publisher = tp.Publisher(folder, "policy")

        def moved(subscriber):
            subscriber.prefetch()
            with counted_bus() as sizes:
                subscriber.apply()
            assert_same(trainer, on_cpu(worker))
            return sum(sizes) / nbytes

        publisher.publish(trainer)
        subscriber = tp.Subscriber(folder, "policy", into=worker)
        assert 1 < moved(subscriber) < 1.01
        assert moved(subscriber) < 0.002
        for is_restarted in (False, True):
            step(trainer, generator)
            publisher.publish(trainer)
            subscriber = (
                tp.Subscriber(folder, "policy", into=worker) if is_restarted else subscriber
            )
            # Each change of 2 bytes comes with a position of 4.
            assert 0.05 < moved(subscriber) < 0.07 and subscriber.changed == ["down", "up"]
        worker["frozen"][7, 7] += 1
        assert moved(subscriber) < 0.16 and subscriber.changed == ["frozen"]
        trainer["up"][:1024].view(torch.int16).random_(-30000, 30000, generator=generator)
        publisher.publish(trainer)  # one block changes too widely for a delta
        assert moved(subscriber) < 0.6


def a_trainer_on_the_device_publishes_and_new_tensors_are_made_there(device):
    generator = torch.Generator().manual_seed(0)
    host = {name: torch.randn(600, 500, generator=generator).bfloat16() for name in ("up", "down")}
    trainer = {name: staged_like(tensor, device) for name, tensor in host.items()}
    with tempfile.TemporaryDirectory() as folder:
        publisher = tp.Publisher(folder, "policy")
        subscriber = tp.Subscriber(folder, "policy", device=device)
        for _ in range(3):
            step(host, generator)
            for name, tensor in host.items():
                trainer[name].copy_(tensor)
            publisher.publish(trainer)
            subscriber.pull()
            assert subscriber.value["up"].device.type == torch.device(device).type
            assert_same(host, on_cpu(subscriber.value))


CHECKS = [
    a_version_is_applied_and_checked_on_the_device,
    a_trainer_on_the_device_publishes_and_new_tensors_are_made_there,
]
