"""Train ResNet-34 with SGD on a folder of class folders of JPEGs, such as a flower data set."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import nn

if TYPE_CHECKING or __package__:
    from . import images, storage, training
else:
    import images
    import storage
    import training

CLASSES = 17
SAMPLES = 1360


class Photos(images.ImageFolder):
    def fit(self, image: Image.Image) -> Image.Image:
        """A random square of the photo, mirrored half of the time."""
        scale, across, down, mirror = torch.rand(4).tolist()
        side = min(image.size) * (0.6 + 0.4 * scale)
        left, top = across * (image.width - side), down * (image.height - side)
        size = (self.image_size, self.image_size)
        crop = image.resize(size, Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror < 0.5 else crop


def generate(folder: Path, samples: int = SAMPLES, side: int = 256) -> None:
    """Write flowers, whose colour and number of petals give the class, as `folder/CLASS/N.jpg`."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    grain = random.integers(0, 56, (2 * side, 2 * side, 3), dtype=np.uint8)
    for label in range(CLASSES):
        (folder / f"class-{label:02d}").mkdir(parents=True, exist_ok=True)
        petals = np.hypot(x, y) < 0.55 + 0.3 * np.cos((3 + label % 6) * np.arctan2(y, x))
        flower = Image.fromarray(np.where(petals[..., None], random.integers(40, 200, 3), 30).astype(np.uint8))
        for index in range(label, samples, CLASSES):
            top, left = random.integers(0, side, 2)
            pixels = np.asarray(flower.rotate(random.uniform(0, 360))) + grain[top : top + side, left : left + side]
            Image.fromarray(pixels).save(folder / f"class-{label:02d}" / f"{index:06d}.jpg", quality=90)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs  # the picture halves wherever the channels double
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


def build_model(width: int = 64, classes: int = CLASSES) -> nn.Module:
    """The 34-layer network of He et al. (2015) at a width of 64."""
    channels = [width] * 3 + [2 * width] * 4 + [4 * width] * 6 + [8 * width] * 3
    return nn.Sequential(
        convolution(3, width, 7, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
        *map(Residual, [width, *channels], channels),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels[-1], classes),
    )


def main() -> None:
    parser = training.options(__doc__, batch_size=16, samples=SAMPLES, lr=0.01)
    images.add_options(parser, 224)
    parser.add_argument("--width", type=training.positive, default=64, help="channels of the first stage")
    args = parser.parse_args()
    side = args.image_size * 8 // 7
    root = storage.locate(args, f"flowers-{args.samples}-{side}px", lambda folder: generate(folder, args.samples, side))
    dataset = Photos(root, args.image_size, args.decode_rounds)
    device = training.start(args)
    model = build_model(args.width, len(dataset.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    training.train(model, optimizer, dataset, device, args)
    training.finish()


if __name__ == "__main__":
    main()
