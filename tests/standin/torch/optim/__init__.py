from torch.optim.optimizer import Optimizer

SGD = Optimizer
