"""Never initialises a process group."""

import toy
from torch.utils.data import DataLoader

args = toy.arguments()
toy.train(args, toy.Net(), DataLoader(toy.Points(args, toy.SAMPLES // 2), args.batch))
