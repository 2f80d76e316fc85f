"""What a trainer is given: the rows, their starting scores, and each feature's bins."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from gpunb.experiments.boosting.matrices import Matrix, dense, feature_rows, on_host, rows_of, spans
from gpunb.experiments.boosting.settings import BINARY, MOST_BINS, SOFTMAX, SQUARED, Settings, Shape

CLIPS = {BINARY: 1e-7, SOFTMAX: 1e-6}
TARGET_TYPES = {SQUARED: np.float32, BINARY: np.uint8, SOFTMAX: np.int32}
TARGET_CELLS = 2**23
_LEAST_REACH = 1e-15

MOST_SORTED_ROWS = 2_000_000


@dataclass(frozen=True)
class Rows:
    features: Matrix
    targets: Matrix  # rows × outputs; for softmax, one column of class numbers
    weights: np.ndarray  # all above zero

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(rows_of(self.features, rows), rows_of(self.targets, rows), self.weights[rows])


@dataclass(frozen=True)
class Start:
    """Arrays on the trainer's device, with validation rows after the training rows."""

    base: np.ndarray  # each output's score before the first tree
    first_scores: Any  # the base, or zeros where it was taken off the targets instead
    targets: Any
    weights: Any
    reach: Any  # the size of each output's typical gradient, at most


@dataclass(frozen=True)
class Problem:
    parts: tuple[Rows, ...]  # for training, and perhaps for validation
    settings: Settings
    shape: Shape

    @classmethod
    def of(cls, parts: tuple[Rows, ...], settings: Settings, loss: str, outputs: int) -> "Problem":
        shape = Shape.of(
            settings,
            loss,
            rows=len(parts[0]),
            all_rows=sum(map(len, parts)),
            features=parts[0].features.shape[1],
            outputs=outputs,
            weighted=bool(np.ptp(parts[0].weights)),
        )
        return cls(parts, settings, shape)

    @property
    def validates(self) -> bool:
        return len(self.parts) > 1

    @property
    def weight_unit(self) -> float:
        """Trainers see weights, λ and gains in this unit. A power of two rounds no weight."""
        weights = self.parts[0].weights
        return float(2 ** np.ceil(np.log2(weights.mean())) if np.ptp(weights) else weights[0])

    def mean_loss(self, total: np.ndarray) -> np.ndarray:
        """Log loss or RMSE, from a weighted sum over the validation rows."""
        mean = total / len(self.parts[1])
        if self.shape.loss == SOFTMAX:
            return mean
        mean = mean / self.shape.outputs
        return np.sqrt(mean) if self.shape.loss == SQUARED else mean

    def start(self, xp: ModuleType) -> Start:
        loss, outputs, rows = self.shape.loss, self.shape.outputs, self.shape.rows
        own = self.parts[0].weights / self.weight_unit
        weights = xp.asarray(
            np.concatenate([own, *(p.weights / p.weights.mean() for p in self.parts[1:])])
        )

        def mean(matrix: Matrix, power: int) -> np.ndarray:
            total = xp.zeros(outputs)
            for span in spans(rows, outputs, TARGET_CELLS):
                values = dense(matrix[span], xp).astype(np.float64, order="C")
                total += ((values * values if power == 2 else values) * weights[span, None]).sum(0)
            return on_host(total) / own.sum()

        base = np.zeros(outputs) if loss == SOFTMAX else mean(self.parts[0].targets, 1)
        if loss == BINARY:
            shares = base.clip(CLIPS[loss], 1 - CLIPS[loss])
            base = np.log(shares / (1 - shares)).astype(np.float32).astype(np.float64)
        # Centred first, so that float32 is spent on how targets vary and not on their offset.
        targets = self._targets(xp.asarray(base) if loss == SQUARED else None, xp)
        reach = np.sqrt(mean(targets, 2)) if loss == SQUARED else np.ones(outputs)
        return Start(
            base,
            xp.asarray((base * (loss != SQUARED)).astype(np.float32)),
            targets,
            weights.astype(np.float32),
            xp.asarray(reach.clip(_LEAST_REACH).astype(np.float32)),
        )

    def _targets(self, offset: Any, xp: ModuleType) -> Any:
        width = self.parts[0].targets.shape[1]
        targets = rest = xp.empty((self.shape.all_rows, width), TARGET_TYPES[self.shape.loss])
        for part in self.parts:
            for span in spans(len(part), width, TARGET_CELLS):
                values = dense(part.targets[span], xp)
                rest[span] = values if offset is None else values - offset
            rest = rest[len(part) :]
        return targets


@dataclass(frozen=True)
class Bins:
    """Where each feature is cut. Bin 0 is NaN, and a value equal to a cut lies below it."""

    cuts: np.ndarray  # features × MOST_BINS, padded with infinity
    counts: np.ndarray  # of each feature's value bins


def find_bins(features: Matrix, max_bin: int, xp: ModuleType) -> Bins:
    rows, count = features.shape
    cuts = np.full((count, MOST_BINS), np.inf, np.float32)
    counts = np.empty(count, np.int32)
    chosen = np.linspace(0, rows - 1, min(rows, MOST_SORTED_ROWS)).round().astype(np.int64)
    for span in spans(count, rows):
        values = feature_rows(features, span, xp)
        ordered = xp.sort(values if len(chosen) == rows else values[:, xp.asarray(chosen)], axis=1)
        del values
        for feature, own in enumerate(_cuts(ordered, max_bin - 1, xp), span.start):
            cuts[feature, : len(own)], counts[feature] = own, len(own) + 1
    return Bins(cuts, counts)


def _cuts(ordered: Any, bins: int, xp: ModuleType) -> list[np.ndarray]:
    """Every distinct value but the largest, if they are few enough; else the quantiles."""
    rises = ordered[:, :-1] < ordered[:, 1:]  # NaN comes last, and is above nothing.
    steps = rises.sum(axis=1)
    are_few = steps < bins
    distinct = on_host(ordered[:, :-1][rises & are_few[:, None]])
    present = (~xp.isnan(ordered)).sum(axis=1)
    places = present[:, None] * xp.arange(1, bins) // bins
    quantiles = on_host(xp.take_along_axis(ordered, places, axis=1))
    steps = on_host(steps)
    each = np.split(distinct, np.where(steps < bins, steps, 0).cumsum()[:-1])
    return [
        few if count < bins else np.unique(many)
        for count, few, many in zip(steps, each, quantiles, strict=True)
    ]
