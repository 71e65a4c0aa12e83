"""Calibration sets as people really gather them: each kind, for photos, sentences and a table."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks import models, samples

COUNT = 32
KINDS = (
    *("Ordinary", "Video frames", "Epochs", "Augmented copies"),
    *("Two cameras", "One class", "First rows"),
)
_DOGS = range(151, 269)  # ImageNet's classes.

Sets = dict[str, list]


def _by_kind(*sets) -> Sets:
    return dict(zip(KINDS, map(list, sets), strict=True))


def _epochs(random, items: list) -> list:
    return [items[index] for _ in range(4) for index in random.permutation(len(items))]


def photo_sets(data: Path, normalization: str, seed: int = 0) -> tuple[Sets, list[np.ndarray]]:
    """Each kind's images, and 64 that are in none of them."""
    random = np.random.default_rng(seed)
    photos = samples.photos(data, "calibration", normalization)[0]
    others, classes = samples.photos(data, "test", normalization)
    mixed, is_tested = list(random.permutation(photos)), np.arange(len(others)) % 8 == 0

    def noisy(image: np.ndarray) -> np.ndarray:
        return image + random.normal(0, 0.03, image.shape)

    def crop(image: np.ndarray, top: float, left: float, share: float) -> np.ndarray:
        offset = np.array([0, top, left]) * (1 - share) * image.shape[1]
        return ndimage.affine_transform(image, [1, share, share], offset, order=1, mode="nearest")

    def augmented(image: np.ndarray) -> np.ndarray:
        cropped = crop(image, *random.random(2), random.uniform(0.75, 1))
        return cropped[..., :: random.choice([1, -1])] * random.uniform(0.8, 1.2)

    def with_passer_by(image: np.ndarray) -> np.ndarray:
        image, (top, left) = noisy(image), random.integers(0, 184, 2)
        image[:, top : top + 40, left : left + 40] = mixed[-1][:, 90:130, 90:130]
        return image

    sets = _by_kind(
        mixed[:COUNT],
        (noisy(crop(mixed[0], 0.5, at, 0.9)) for at in np.linspace(0, 1, COUNT)),
        _epochs(random, mixed[: COUNT // 4]),
        map(augmented, _epochs(random, mixed[: COUNT // 4])),
        (with_passer_by(mixed[index % 2]) for index in range(COUNT)),
        random.permutation(others[np.isin(classes, _DOGS) & ~is_tested])[:COUNT],
        photos[:COUNT],
    )
    as_batches = {kind: [np.float32(x)[None] for x in each] for kind, each in sets.items()}
    return as_batches, [x[None] for x in others[is_tested]]


def sentence_sets(data: Path, seed: int = 0) -> tuple[Sets, list[str]]:
    """A video is a window that slides over a text, and a camera is a template of log lines."""
    random = np.random.default_rng(seed)
    rows, tested = samples.sentences(data, "calibration"), samples.sentences(data, "test", 128)
    others = [text for text in samples.sentences(data, "test") if text not in tested]
    mixed = random.permutation(rows).tolist()
    words = " ".join(mixed).split()

    def without_a_word(text: str) -> str:
        parts = text.split()
        return " ".join(np.delete(parts, random.integers(len(parts))))

    templates = ("Sensor {} read {} degrees.", "Order {} was shipped in {} days.")
    sets = _by_kind(
        mixed[:COUNT],
        (" ".join(words[start : start + 24]) for start in range(COUNT)),
        _epochs(random, mixed[: COUNT // 4]),
        map(without_a_word, _epochs(random, mixed[: COUNT // 4])),
        (templates[index % 2].format(*random.integers(99, size=2)) for index in range(COUNT)),
        [text for text in others if text.startswith("A man is")][:COUNT],
        others[:COUNT],
    )
    return sets, tested


def sensor_table(seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Drawn readings of 12 machines over two years, in unlike units, and a class for each row."""
    random, rows = np.random.default_rng(seed), 8000
    time, machine = np.linspace(0, 2, rows), random.integers(12, size=rows)
    columns = [
        12 + 14 * np.sin(2 * np.pi * time) + random.normal(0, 1, rows),  # Degrees outside.
        40 * time + random.normal(0, 0.2, rows),  # Wear.
        *(random.normal(size=(6, 12))[:, machine] + 0.2 * random.normal(size=(6, rows))),
        *(random.normal(size=(6, rows)) * np.geomspace(1, 30, 6)[:, None]),
        random.lognormal(0, 0.6, rows),
        machine,
    ]
    table = np.float32(columns).T
    standard = (table - table.mean(0)) / table.std(0)
    hidden = np.tanh(standard @ random.normal(size=(len(columns), 16)) / 3)
    return table, (hidden @ random.normal(size=(16, 5))).argmax(axis=1)


def table_sets(seed: int = 0) -> tuple[Sets, list[np.ndarray]]:
    """A video is a run of rows that change slowly, and a camera is one machine."""
    random, (table, classes) = np.random.default_rng(seed), sensor_table()
    tested, table, classes = table[1::8], table[::2], classes[::2]
    count, order = 4 * COUNT, random.permutation(len(table))
    mixed, spread = table[order], table.std(axis=0)
    copies = np.array(_epochs(random, mixed[:COUNT]))
    sets = _by_kind(
        mixed[:count],
        mixed[0] + 0.03 * spread * random.normal(size=(count, len(spread))).cumsum(axis=0),
        copies,
        copies + 0.05 * spread * random.normal(size=copies.shape),
        mixed[mixed[:, -1] < 2][:count],
        mixed[classes[order] == np.bincount(classes).argmax()][:count],
        table[:count],
    )

    def as_batches(rows) -> list[np.ndarray]:
        return np.array_split(np.float32(rows), len(rows) // 16)

    return {kind: as_batches(rows) for kind, rows in sets.items()}, as_batches(tested)


def table_model() -> Path:
    return models.cached("sensor-table", _train_on_the_table)


def _train_on_the_table(path: Path) -> None:
    """A perceptron that takes raw units: its first layer holds the standardization."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    table, classes = map(torch.from_numpy, sensor_table())
    mean, std = table.mean(0), table.std(0)
    sizes = (table.shape[1], 128), (128, 128), (128, 5)
    first, second, last = (nn.Linear(*size) for size in sizes)
    net = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
    adam = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(len(table), (600, 128)):
        adam.zero_grad()
        nn.functional.cross_entropy(net((table[rows] - mean) / std), classes[rows]).backward()
        adam.step()
    with torch.no_grad():
        first.weight /= std
        first.bias -= first.weight @ mean
    models.export_torch(net, {"input": table[:2]}, {0: "batch"}, path)
