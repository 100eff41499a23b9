from torch import nn


def build():
    return nn.Sequential(nn.Linear(784, 320), nn.ReLU(), nn.Linear(320, 10))  # 1 MB of gradients
