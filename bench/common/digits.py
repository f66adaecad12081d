"""Judging generated digits: a small classifier, and Fréchet distances in pixels and in its features."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

_STEPS, _BATCH, _SHIFT = 2000, 128, 2


def train_classifier(images: np.ndarray, labels: np.ndarray) -> nn.Sequential:
    """It sees only real training images, each moved by up to two pixels."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 24, 5, 2, 2), nn.ReLU(), nn.Conv2d(24, 48, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Conv2d(48, 64, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()]
    network = nn.Sequential(*layers, *head, nn.Linear(128, 10)).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=_STEPS)
    for rows in torch.randint(len(images), (_STEPS, _BATCH)).numpy():
        moved = _tensor(images[rows]).roll(torch.randint(-_SHIFT, _SHIFT + 1, (2,)).tolist(), (2, 3))
        nn.functional.cross_entropy(network(moved), torch.tensor(labels[rows]).long()).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return network


def _tensor(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images[:, None] / 255, dtype=torch.float32)


@dataclass(frozen=True)
class Gaussian:
    mean: np.ndarray
    covariance: np.ndarray

    @staticmethod
    def of(values: np.ndarray) -> "Gaussian":
        return Gaussian(values.mean(axis=0, dtype=np.float64), np.cov(values, rowvar=False))

    def frechet(self, other: "Gaussian") -> float:
        """The squared distance, as the paper gives it."""
        sizes, axes = np.linalg.eigh(self.covariance)
        root = axes * np.sqrt(sizes.clip(0))
        shared = np.sqrt(np.linalg.eigvalsh(root.T @ other.covariance @ root).clip(0)).sum()
        spreads = np.trace(self.covariance) + np.trace(other.covariance)
        return float(((self.mean - other.mean) ** 2).sum() + spreads - 2 * shared)


class Judge:
    """Compares images, on the scale 0 to 255, with the training set."""

    def __init__(self, classifier: nn.Sequential, real: np.ndarray) -> None:
        self.classifier = classifier
        self.real = self._described(real)[:2]

    def __call__(self, images: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        pixels, features, guesses = self._described(images)
        return {
            "pixel": self.real[0].frechet(pixels),
            "feature": self.real[1].frechet(features),
            "accuracy": float((guesses == labels).mean()),
        }

    @torch.no_grad()
    def _described(self, images: np.ndarray) -> tuple[Gaussian, Gaussian, np.ndarray]:
        features = torch.cat([self.classifier[:-1](part) for part in _tensor(images).split(500)])
        guesses = self.classifier[-1](features).argmax(dim=1).numpy()
        return Gaussian.of(images.reshape(len(images), -1) / 255), Gaussian.of(features.numpy()), guesses
