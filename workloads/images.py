"""A data set of image files, with one folder for each class."""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import Dataset

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """Reads and decodes one file for each sample. `decode_rounds` adds that many augmentations through JPEG."""

    mode = "RGB"

    def __init__(self, root: str | Path, image_size: int, decode_rounds: int = 0) -> None:
        folders = sorted(path for path in Path(root).glob("[!.]*") if path.is_dir())
        self.classes = [folder.name for folder in folders]
        self.samples = [
            (str(path), label)
            for label, folder in enumerate(folders)
            for path in sorted(folder.glob("[!.]*"))
            if path.suffix.lower() in SUFFIXES
        ]
        if not self.samples:
            raise SystemExit(f"{root} holds no images. Lay them out as {root}/CLASS/NAME.jpg, one folder for a class.")
        self.image_size = image_size
        self.decode_rounds = decode_rounds

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        with open(path, "rb") as file:
            image = Image.open(io.BytesIO(file.read())).convert(self.mode)
        for _ in range(self.decode_rounds):
            image = recompress(image)
        pixels = np.atleast_3d(np.asarray(self.fit(image), dtype=np.float32))
        return torch.from_numpy(pixels.transpose(2, 0, 1) / 127.5 - 1), label

    def fit(self, image: Image.Image) -> Image.Image:
        size = (self.image_size, self.image_size)
        return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)


def recompress(image: Image.Image) -> Image.Image:
    encoded = io.BytesIO()
    image.filter(ImageFilter.GaussianBlur(0.2)).save(encoded, "JPEG", quality=95)
    return Image.open(encoded).convert(image.mode)


def add_options(parser: argparse.ArgumentParser, image_size: int) -> None:
    parser.add_argument("--image-size", type=int, default=image_size, help="side of the model's input, in pixels")
    parser.add_argument("--decode-rounds", type=int, default=0, help="extra blur, encode and decode rounds per sample")
