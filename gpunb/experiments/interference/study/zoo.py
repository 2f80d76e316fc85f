"""The zoos: sets of real workloads that are profiled, and measured in pairs, to test `predict`.

Change the predictor only in the light of the "design" zoo. "held-out" is for reporting its error.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from gpunb.device import Device
from gpunb.device.peers import pytorch_has_gpu, skipping
from gpunb.errors import InputError, suggest
from gpunb.experiments.interference.colocation import colocate
from gpunb.experiments.interference.gpu.stress import Sizes
from gpunb.experiments.interference.profiles import profile
from gpunb.inputs.names import repeated_names
from gpunb.timing.gpu import Work

COMPUTE, MEMORY = "compute", "memory"
ZOOS = ("held-out", "design", "none")
_ROW = 4096
_ROWS_PER_SM = 128


@dataclass(frozen=True)
class Workload:
    """A function on which to try the predictor.

    Attributes:
        name: Its name in the tables, which no other workload may have.
        bound: "compute" or "memory", by its arithmetic for each byte. Only the simple rule that
            `predict` is compared with uses it.
        fn: The function, as `colocate` takes it.
        is_model: Whether it is a whole model. Pairs with a model are scored apart.
    """

    name: str
    bound: str
    fn: Work
    is_model: bool = False

    def __post_init__(self) -> None:
        if self.bound not in (COMPUTE, MEMORY):
            advice = suggest(self.bound, (COMPUTE, MEMORY))
            raise InputError(f"In {self.name!r}, bound cannot be {self.bound!r}. {advice}")


def check_zoo(name: str) -> None:
    """Raise an `InputError` unless the name is "held-out", "design" or "none"."""
    if name not in ZOOS:
        raise InputError(f"No zoo is named {name!r}. {suggest(name, ZOOS)}")


def workloads_of(name: str, card: Device) -> list[Workload]:
    """The workloads of the named zoo, sized for `card`. With PyTorch, they include its models."""
    sms = Sizes.of(card).sms
    with card.use():
        networks = []
        with skipping("PyTorch"):
            for each in models(name, f"cuda:{card.ordinal}", sms) if pytorch_has_gpu() else []:
                with skipping(f"PyTorch's {each.name}"):
                    each.fn()
                    networks.append(each)
        return kernels(name, card.xp, sms) + networks


def profile_each(workloads: list[Workload], card: Device) -> pd.DataFrame:
    """Profile each workload on `card`, and give the table `profiles`."""
    _require_distinct_names(workloads)
    frames = []
    for each in workloads:
        began = time.perf_counter()
        try:
            frame = profile(each.fn, device=card).to_frame()
        except InputError as error:
            raise type(error)(f"Profiling {each.name!r}: {error}") from error
        about = {"workload": each.name, "bound": each.bound, "is_model": each.is_model}
        frames.append(frame.assign(**about, profiling_seconds=time.perf_counter() - began))
    return pd.concat(frames, ignore_index=True)


def measure_pairs(workloads: list[Workload], card: Device, max_time: float) -> pd.DataFrame:
    """Colocate each pair on `card` for about `max_time` seconds, and give the table `pairs`.

    It has two rows for each pair: one for each workload beside the other.
    """
    _require_distinct_names(workloads)
    frames = [
        colocate(a.fn, b.fn, max_time=max_time, device=card)
        .to_frame()
        .assign(workload=[a.name, b.name], beside=[b.name, a.name])
        for a, b in itertools.combinations(workloads, 2)
    ]
    return pd.concat(frames, ignore_index=True)


def _require_distinct_names(workloads: list[Workload]) -> None:
    """The tables are joined by name, so namesakes would be scored as one workload."""
    names = [each.name for each in workloads]
    if repeated := repeated_names(names):
        name, count = repeated[0], names.count(repeated[0])
        raise InputError(f"{count} workloads are named {name!r}. Give each a name of its own.")


def kernels(zoo: str, xp: ModuleType, sms: int) -> list[Workload]:
    """The zoo's kernels. Each has its own arrays, so that none warms the cache for another."""
    check_zoo(zoo)
    if zoo == "none":
        return []
    values = np.random.default_rng(0).standard_normal(sms * _ROWS_PER_SM * _ROW, np.float32)

    def array(*shape: int, dtype: type = np.float32) -> Any:
        return xp.array(np.resize(values[: math.prod(shape)], shape).astype(dtype, copy=False))

    side = 128 * round(1.4 * math.sqrt(sms))
    parts = [_held_out] if zoo == "held-out" else [_common_kernels, _other_kernels]
    return [each for part in parts for each in part(xp, array, sms * _ROWS_PER_SM, side)]


def _held_out(xp: Any, array: Callable[..., Any], rows: int, side: int) -> Iterator[Workload]:
    def polynomial(x: Any) -> Any:
        return functools.reduce(lambda total, _: total * x + np.float32(0.5), range(8), x)

    def pooled(x: Any) -> Any:
        return x.reshape(-1, 2, _ROW // 2, 2).max(axis=(1, 3))

    def distances(a: Any, b: Any) -> Any:
        return ((b * b).sum(axis=1) - 2 * (a @ b.T)).argmin(axis=1)

    complexes = (array(side, side, dtype=np.complex64) for _ in range(2))
    yield _on("complex matmul", COMPUTE, xp.matmul, *complexes)
    yield _on("nearest centres", COMPUTE, distances, array(rows, 256), array(1024, 256))
    yield _on("thin matmul", MEMORY, xp.matmul, array(16, rows), array(rows, _ROW))
    yield _on("row lengths", MEMORY, lambda x: xp.linalg.norm(x, axis=1), array(rows // 2, _ROW))
    yield _on("rolled columns", MEMORY, lambda x: xp.roll(x, 100, axis=1), array(rows, _ROW))
    yield _on("outer product", MEMORY, xp.outer, array(rows), array(_ROW))
    yield _on("polynomial", MEMORY, polynomial, array(rows // 8, _ROW))
    yield _on("max pooling", MEMORY, pooled, array(rows // 2, _ROW))
    yield _on("image FFTs", MEMORY, xp.fft.rfft2, array(rows // 32, 256, 256))
    yield _on("sorted rows", MEMORY, xp.argsort, array(rows // 32, _ROW))


def _common_kernels(xp: Any, array: Callable[..., Any], rows: int, side: int) -> Iterator[Workload]:
    def softmax(x: Any) -> Any:
        exponentials = xp.exp(x - x.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def stencil(x: Any) -> Any:
        return (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) * np.float32(0.25)

    places = xp.asarray(np.random.default_rng(1).integers(0, rows * _ROW, rows * _ROW // 8))
    yield _on("matmul", COMPUTE, xp.matmul, array(side, side), array(side, side))
    halves = (array(2 * side, 2 * side, dtype=np.float16) for _ in range(2))
    yield _on("fp16 matmul", COMPUTE, xp.matmul, *halves)
    narrow = array(side // 4, 8 * side), array(8 * side, side // 4)
    yield _on("narrow matmul", COMPUTE, xp.matmul, *narrow)
    yield _on("softmax", MEMORY, softmax, array(rows // 2, _ROW))
    yield _on("sum", MEMORY, xp.sum, array(rows * _ROW))
    yield _on("column maxima", MEMORY, lambda x: x.max(axis=0), array(rows, _ROW))
    yield _on("sort", MEMORY, xp.sort, array(rows * _ROW // 16))
    yield _on("gather", MEMORY, xp.take, array(rows * _ROW), places)
    yield _on("FFT", MEMORY, xp.fft.fft, array(rows // 2, _ROW, dtype=np.complex64))
    yield _on("stencil", MEMORY, stencil, array(rows // 2, _ROW))


def _other_kernels(xp: Any, array: Callable[..., Any], rows: int, side: int) -> Iterator[Workload]:
    def normalise(x: Any) -> Any:
        return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)

    def squash(x: Any) -> Any:
        return xp.tanh(xp.sin(xp.tanh(x)))

    doubles = (array(side, side, dtype=np.float64) for _ in range(2))
    yield _on("fp64 matmul", COMPUTE, xp.matmul, *doubles)
    batches = (array(rows // 16, 128, 128) for _ in range(2))
    yield _on("batched matmul", COMPUTE, xp.matmul, *batches)
    yield _on("fp64 tanh", COMPUTE, squash, array(rows * _ROW // 4, dtype=np.float64))
    yield _on("add", MEMORY, xp.add, array(rows, _ROW), array(rows, _ROW))
    yield _on("transpose", MEMORY, lambda x: xp.ascontiguousarray(x.T), array(rows, _ROW))
    yield _on("layer norm", MEMORY, normalise, array(rows // 2, _ROW))
    yield _on("matrix × vector", MEMORY, xp.matmul, array(rows, _ROW), array(_ROW))
    yield _on("running sum", MEMORY, xp.cumsum, array(rows * _ROW // 2))
    yield _on("row argmax", MEMORY, lambda x: x.argmax(axis=1), array(rows, _ROW))


def _on(name: str, bound: str, operation: Callable[..., object], *operands: Any) -> Workload:
    return Workload(name, bound, lambda: operation(*operands))


def models(zoo: str, device: str, sms: int) -> list[Workload]:
    """Small whole models in PyTorch, with random weights. `device` is PyTorch's name for it."""
    import torch
    from torch import nn

    from gpunb.experiments.interference.study.transformer import DECODE, STEPS, step_of

    def inference(name: str, model: Any, *shape: int) -> Workload:
        model, batch = model.to(device).eval(), torch.randn(shape, device=device)
        return Workload(name, COMPUTE, torch.inference_mode()(lambda: model(batch)), True)

    if zoo == "held-out":
        return [
            Workload(kind, MEMORY if kind == DECODE else COMPUTE, step_of(kind, device, sms), True)
            for kind in STEPS
        ]
    if zoo != "design":
        return []
    layers = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    blocks = [
        layer
        for inputs, outputs, stride in ((3, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1))
        for layer in (nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return [
        inference("perceptron", nn.Sequential(*layers), 32 * sms, 1024),
        inference("convolutional net", network, max(1, sms // 2), 3, 64, 64),
        inference("transformer", nn.TransformerEncoder(layer, 2), max(1, sms // 8), 256, 512),
        *(() if device == "cpu" else _graphed_models(device, sms)),
    ]


def _graphed_models(device: str, sms: int) -> Iterator[Workload]:
    """In bfloat16, with many short kernels that Python could not launch fast enough."""
    import torch
    from torch import nn

    from gpunb.experiments.interference.study.transformer import Graphed

    def graphed(name: str, bound: str, model: Any, *shape: int, trains: bool = False) -> Workload:
        model = model.to(device, torch.bfloat16).train(trains)
        batch = torch.randn(shape, device=device, dtype=torch.bfloat16)

        def step() -> None:
            model.zero_grad()
            with torch.set_grad_enabled(trains):
                output = model(batch)
                if trains:
                    output.float().square().mean().backward()

        return Workload(name, bound, Graphed(step, device), True)

    def dense(width: int) -> Any:
        layers = ((nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU()) for _ in range(16))
        return nn.Sequential(*itertools.chain(*layers))

    def convolutional() -> Any:
        layers = ((nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(8))
        return nn.Sequential(*itertools.chain(*layers))

    yield graphed("small dense net", MEMORY, dense(2048), 4, 2048)
    yield graphed("large dense net", COMPUTE, dense(1536), 24 * sms, 1536)
    yield graphed("dense net's gradients", COMPUTE, dense(1024), 16 * sms, 1024, trains=True)
    yield graphed("one image", COMPUTE, convolutional(), 1, 64, 56, 56)
    yield graphed("images' gradients", COMPUTE, convolutional(), sms // 4, 64, 56, 56, trains=True)
