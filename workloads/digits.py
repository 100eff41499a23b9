"""Train a small convolutional network to classify images of digits."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

if TYPE_CHECKING or __package__:
    from . import images, storage, training
else:
    import images
    import storage
    import training

SIDE = 28
SAMPLES = 4096


class Digits(images.ImageFolder):
    mode = "L"

    def __init__(self, root: str | Path, image_size: int = SIDE, decode_rounds: int = 0) -> None:
        super().__init__(root, image_size, decode_rounds)


def generate(folder: Path, samples: int = SAMPLES) -> None:
    """Write printed digits, shifted, tilted and noisy, as `folder/DIGIT/N.png`."""
    random = np.random.default_rng(0)
    font = ImageFont.load_default(22)
    for digit in range(10):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        glyph = Image.new("L", (SIDE, SIDE))
        ImageDraw.Draw(glyph).text((8, 0), str(digit), fill=215, font=font)
        for index in range(digit, samples, 10):
            shift = (int(random.integers(-3, 4)), int(random.integers(-3, 4)))
            moved = np.asarray(glyph.rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR, translate=shift))
            noisy = moved + random.integers(0, 40, moved.shape, dtype=np.uint8)
            Image.fromarray(noisy).save(folder / str(digit) / f"{index:06d}.png", compress_level=0)


def build_model(width: int = 32, classes: int = 10) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(2 * width, 2 * width, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * width, 6 * width),
        nn.ReLU(),
        nn.Linear(6 * width, classes),
    )


def main() -> None:
    parser = training.options(__doc__, batch_size=8, samples=SAMPLES, lr=0.02)
    images.add_options(parser, SIDE)
    parser.add_argument("--width", type=training.positive, default=32, help="channels of the first convolution")
    args = parser.parse_args()
    root = storage.locate(args, f"digits-{args.samples}", lambda folder: generate(folder, args.samples))
    dataset = Digits(root, args.image_size, args.decode_rounds)
    device = training.start(args)
    model = build_model(args.width, len(dataset.classes)).to(device)
    training.train(model, torch.optim.SGD(model.parameters(), args.lr, momentum=0.9), dataset, device, args)
    training.finish()


if __name__ == "__main__":
    main()
