"""An optimizer that launches a kernel, and torch's hooks for the steps of all optimizers."""

from types import SimpleNamespace

from torch import _hub

_global_optimizer_pre_hooks, _global_optimizer_post_hooks = {}, {}


def register_optimizer_step_pre_hook(hook):
    return _register(_global_optimizer_pre_hooks, hook)


def register_optimizer_step_post_hook(hook):
    return _register(_global_optimizer_post_hooks, hook)


def _register(hooks, hook):
    hooks[key := object()] = hook
    return SimpleNamespace(remove=lambda: hooks.pop(key, None))


class Optimizer:
    def __init__(self, parameters, lr):
        self.param_groups = [{"params": list(parameters), "lr": lr}]

    def zero_grad(self):
        pass

    def step(self):
        for hook in list(_global_optimizer_pre_hooks.values()):
            hook(self, (self,), {})
        _hub.blocked("compute", spins=True)()
        for hook in list(_global_optimizer_post_hooks.values()):
            hook(self, (self,), {})
