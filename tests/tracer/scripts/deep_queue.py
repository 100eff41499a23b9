"""A loop of so many steps, whose two workers queue 16 batches. Usage: STEPS."""

import sys

import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        return torch.ones(4)


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for rows in torch.utils.data.DataLoader(Rows(), num_workers=2, prefetch_factor=8):
    model(rows).sum().backward()
    optimizer.step()
