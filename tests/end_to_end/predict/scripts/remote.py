import time

import torch
from torch.utils.data import DataLoader


class Remote:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.06)
        return torch.ones(4)


torch.set_num_threads(1)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
loader = DataLoader(Remote(), batch_size=1)
for batch in loader:
    model(batch).sum().backward()
    time.sleep(0.03)
    optimizer.step()
