"""A language model's three kinds of step, in PyTorch with random weights, each as a CUDA graph."""

from typing import Any

import torch
from torch import nn

from gpunb.timing.gpu import Work

STEPS = DECODE, PREFILL, TRAINING = ("decode", "prefill", "training")
_WIDTH, _HEADS, _LAYERS, _CONTEXT = 768, 12, 12, 512


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mix = nn.Linear(_WIDTH, _WIDTH)
        widen, narrow = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.perceptron = nn.Sequential(nn.LayerNorm(_WIDTH), widen, nn.GELU(), narrow)
        self.cache: Any = None  # the keys and values of earlier tokens

    def forward(self, x: Any) -> Any:
        projected = self.project(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.cache is not None:
            self.cache[:, :, :, -1:] = projected[1:]
        keys, values = projected[1:] if self.cache is None else self.cache
        attended = nn.functional.scaled_dot_product_attention(
            projected[0], keys, values, is_causal=self.cache is None
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


def step_of(kind: str, device: str, sms: int) -> Work:
    """`device` is PyTorch's name for it. The batch grows with the card's `sms`."""
    on_cpu, batch = device == "cpu", max(1, sms // 16)
    where = {"device": device, "dtype": torch.float32 if on_cpu else torch.bfloat16}
    model = nn.Sequential(*(Layer() for _ in range(min(_LAYERS, sms)))).to(**where)
    tokens = torch.randn(batch, 1 if kind == DECODE else _CONTEXT, _WIDTH, **where)
    for layer in model if kind == DECODE else ():
        layer.cache = torch.randn(2, batch, _HEADS, _CONTEXT, _WIDTH // _HEADS, **where)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train() -> Any:
        optimiser.zero_grad()
        (loss := model(tokens).float().square().mean()).backward()
        optimiser.step()
        return loss.detach()

    step = train if kind == TRAINING else torch.no_grad()(lambda: model(tokens))
    return step if on_cpu else Graphed(step, device)


class Graphed:
    """It has a stream of its own, since graphs that share one's cuBLAS workspace hang together."""

    def __init__(self, step: Work, device: str) -> None:
        self._step = step  # The graph does not keep the weights alive.
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            for _ in range(3):  # Libraries must have started before a capture.
                step()
        with torch.cuda.device(device), torch.cuda.graph(self._graph, stream=stream):
            self._result = step()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._result
