"""A GAN, fed by torchdata's StatefulDataLoader."""

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

args = toy.arguments()
dist.init_process_group("gloo")
critic = DistributedDataParallel(toy.Net())
generator = DistributedDataParallel(torch.nn.Linear(8, 8))
for_critic, for_generator = (torch.optim.Adam(model.parameters(), lr=1e-3) for model in (critic, generator))
loader = toy.sharded(args, kind=StatefulDataLoader)
for _ in range(toy.EPOCHS):
    for real, _ in loader:
        fake = generator(real.cos())
        scores = critic(torch.cat([real, fake.detach()]))
        critic_loss = softplus(-scores[: len(real)]).mean() + softplus(scores[len(real) :]).mean()
        for_critic.zero_grad()
        critic_loss.backward()
        for_critic.step()

        loss = softplus(-critic.module(fake)).mean()
        for_generator.zero_grad()
        loss.backward()
        for_generator.step()
        toy.log(args, loss=loss.item(), critic_loss=critic_loss.item(), resumable=bool(loader.state_dict()))
