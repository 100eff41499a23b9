"""Find out why a PyTorch DDP job is slow, what to change, and whether the change worked."""

__version__ = "0.1.0"
