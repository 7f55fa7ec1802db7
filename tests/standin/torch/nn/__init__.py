"""Layers that launch a kernel, and compute nothing."""

from types import SimpleNamespace

import torch
from torch import _hub


class Module:
    def __init__(self, *_):
        self.before_forward = self.after_backward = lambda: None

    def to(self, device):
        torch.cuda.make_context(device.index)
        return self

    def parameters(self):
        return []

    def __call__(self, inputs):
        self.before_forward()
        _hub.blocked("compute", spins=True)()
        return torch.Tensor(*inputs.shape, backward=self._backward)

    def _backward(self):
        _hub.blocked("compute", spins=True)()
        self.after_backward()


Sequential = Linear = ReLU = Module
functional = SimpleNamespace(mse_loss=lambda outputs, targets: outputs)
