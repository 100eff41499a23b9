"""A Hydra application that prints what it was configured with."""

import hydra
import pace
import psutil
import torch


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    print(f"configured: batch {config.data.batch_size}, width {config.model.width}, pause {pace.PAUSE_S}")
    print(f"fork server {psutil.Process().parent().ppid()}")
    model = torch.nn.Linear(config.model.width, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(100):
        model(torch.ones(config.data.batch_size, config.model.width)).sum().backward()
        pace.pause()
        optimizer.step()


if __name__ == "__main__":
    main()
