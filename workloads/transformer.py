"""Train a small transformer to predict the next token, from a memory-mapped file of 16-bit tokens."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

if TYPE_CHECKING or __package__:
    from . import storage, training
else:
    import storage
    import training

FILE_NAME = "tokens.bin"
SAMPLES = 131072
SEQ_LEN = 128
VOCAB = 512
HEADS = 4


class Tokens(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Consecutive windows of a token file, or of `tokens.bin` in a folder."""

    def __init__(self, root: str | Path, seq_len: int = SEQ_LEN, vocab: int = VOCAB) -> None:
        self.path = Path(root) / FILE_NAME if Path(root).is_dir() else Path(root)
        if not self.path.is_file():
            raise SystemExit(f"{self.path} does not exist. Give --data a file of uint16 tokens, or add --generate.")
        self.count = self.path.stat().st_size // 2
        self.seq_len = seq_len
        self.vocab = vocab
        self.tokens: np.ndarray | None = None  # mapped on first use, so that a spawned worker is not sent a copy

    def __len__(self) -> int:
        return max(self.count - 1, 0) // self.seq_len

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.tokens is None:
            self.tokens = np.asarray(np.memmap(self.path, "<u2", mode="r", shape=self.count))
        window = self.tokens[index * self.seq_len : (index + 1) * self.seq_len + 1].astype(np.int64)
        if window.max() >= self.vocab:
            raise ValueError(f"{self.path} holds the token {window.max()}, but --vocab is {self.vocab}. Raise --vocab.")
        return torch.from_numpy(window[:-1]), torch.from_numpy(window[1:])


def generate(folder: Path, samples: int = SAMPLES, seq_len: int = SEQ_LEN, vocab: int = VOCAB) -> None:
    """Write a random walk over the vocabulary, so that each token says something about the next."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    count, chunk = samples * seq_len + 1, 1 << 22
    with open(folder / FILE_NAME, "wb") as file:
        for done in range(0, count, chunk):
            strides = random.integers(1, 5, min(chunk, count - done), dtype=np.uint8)
            (strides.cumsum(dtype=np.uint32) % vocab).astype("<u2").tofile(file)


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, seq_len: int, vocab: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.position = nn.Parameter(torch.zeros(seq_len, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        states = self.embedding(tokens) + self.position[:length]
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.head(states)


def build_model(width: int = 128, layers: int = 2, seq_len: int = SEQ_LEN, vocab: int = VOCAB) -> nn.Module:
    return LanguageModel(width, layers, seq_len, vocab)


def main() -> None:
    parser = training.options(__doc__, batch_size=4, samples=SAMPLES, lr=0.001)
    parser.add_argument("--width", type=training.positive, default=128, help=f"embedding size, a multiple of {HEADS}")
    parser.add_argument("--layers", type=training.positive, default=2, help="transformer blocks")
    parser.add_argument("--seq-len", type=training.positive, default=SEQ_LEN, help="tokens in a sample")
    parser.add_argument("--vocab", type=training.positive, default=VOCAB, help="number of distinct tokens")
    args = parser.parse_args()
    if args.width % HEADS:
        parser.error(f"--width must be a multiple of {HEADS}, not {args.width}")
    name = f"tokens-{args.samples}x{args.seq_len}-of-{args.vocab}"
    root = storage.locate(args, name, lambda folder: generate(folder, args.samples, args.seq_len, args.vocab))
    dataset = Tokens(root, args.seq_len, args.vocab)
    device = training.start(args)
    model = build_model(args.width, args.layers, args.seq_len, args.vocab).to(device)
    training.train(model, torch.optim.AdamW(model.parameters(), args.lr), dataset, device, args)
    training.finish()


if __name__ == "__main__":
    main()
