import toy
from torch.utils.checkpoint import checkpoint


class Recomputing(toy.Net):
    def forward(self, inputs):
        hidden = checkpoint(self.first, inputs, use_reentrant=False)
        return checkpoint(self.rest, hidden, use_reentrant=True)
