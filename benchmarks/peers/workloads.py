"""The benchmarks' models, as a user of PyTorch would write them, each with one batch of data."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

Built = tuple[nn.Sequential, torch.Tensor, torch.Tensor]  # A model, its input and the labels.


@dataclass
class Gpt:
    width: int
    layers: int
    heads: int
    length: int
    vocab: int
    batch: int
    microbatches: int

    def flops(self) -> float:
        """Of a training step. Causal attention counts as half a square."""
        per_layer = 12 * self.width**2 + self.length * self.width
        return 6.0 * (self.layers * per_layer + self.vocab * self.width) * self.batch * self.length

    def build(self) -> Built:
        head = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, self.vocab, False))
        model = nn.Sequential(Embed(self), *(GptBlock(self) for _ in range(self.layers)), head)
        return model, *random_text(self.vocab, self.batch, self.length)


def random_text(vocab: int, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    text = torch.randint(0, vocab, (batch, length + 1))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def split_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class Embed(nn.Module):
    def __init__(self, w: Gpt) -> None:
        super().__init__()
        self.tokens = nn.Embedding(w.vocab, w.width)
        self.positions = nn.Parameter(0.02 * torch.randn(w.length, w.width))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.tokens(input_ids) + self.positions


class GptBlock(nn.Module):
    def __init__(self, w: Gpt) -> None:
        super().__init__()
        self.heads = w.heads
        self.norm1 = nn.LayerNorm(w.width)
        self.qkv = nn.Linear(w.width, 3 * w.width)
        self.out = nn.Linear(w.width, w.width)
        self.norm2 = nn.LayerNorm(w.width)
        self.up = nn.Linear(w.width, 4 * w.width)
        self.down = nn.Linear(4 * w.width, w.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (split_heads(t, self.heads) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


@dataclass
class Llama:
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    length: int
    vocab: int
    batch: int
    microbatches: int

    def build(self) -> Built:
        model = nn.Sequential(
            nn.Embedding(self.vocab, self.width),
            *(LlamaBlock(self) for _ in range(self.layers)),
            nn.Sequential(nn.RMSNorm(self.width, 1e-5), nn.Linear(self.width, self.vocab, False)),
        )
        return model, *random_text(self.vocab, self.batch, self.length)


class LlamaBlock(nn.Module):
    def __init__(self, w: Llama) -> None:
        super().__init__()
        self.heads, self.key_heads = w.heads, w.key_heads
        head_width = w.width // w.heads
        self.norm1 = nn.RMSNorm(w.width, 1e-5)
        self.q = nn.Linear(w.width, w.width, False)
        self.k = nn.Linear(w.width, w.key_heads * head_width, False)
        self.v = nn.Linear(w.width, w.key_heads * head_width, False)
        self.out = nn.Linear(w.width, w.width, False)
        self.norm2 = nn.RMSNorm(w.width, 1e-5)
        self.gate = nn.Linear(w.width, w.inner, False)
        self.up = nn.Linear(w.width, w.inner, False)
        self.down = nn.Linear(w.inner, w.width, False)
        rates = 10000.0 ** (-torch.arange(0, head_width, 2) / head_width)
        angles = torch.outer(torch.arange(w.length), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat((-second, first), -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        q = self.rotate(split_heads(self.q(normed), self.heads))
        k = self.rotate(split_heads(self.k(normed), self.key_heads))
        v = split_heads(self.v(normed), self.key_heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


@dataclass
class ResNet18:
    """Its batch norms keep their statistics, as in fine-tuning, and train their scales."""

    side: int
    classes: int
    batch: int
    microbatches: int

    def build(self) -> Built:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        model = nn.Sequential(
            nn.Sequential(normed_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
            *map(ResidualBlock, widths, widths[1:]),
            nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, self.classes)),
        )
        images = torch.randn(self.batch, 3, self.side, self.side)
        return model.eval(), images, torch.randint(0, self.classes, (self.batch,))


def normed_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else normed_convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.second(F.relu(self.first(x), True)) + self.skip(x), True)


Workload = Gpt | Llama | ResNet18

WORKLOADS: dict[str, Workload] = {
    "gpt": Gpt(width=384, layers=8, heads=6, length=128, vocab=2048, batch=16, microbatches=8),
    "tiny": Gpt(width=32, layers=4, heads=2, length=8, vocab=64, batch=32, microbatches=32),
    "llama": Llama(
        width=768,
        inner=2048,
        layers=12,
        heads=12,
        key_heads=4,
        length=256,
        vocab=32000,
        batch=4,
        microbatches=4,
    ),
    "resnet": ResNet18(side=224, classes=1000, batch=32, microbatches=8),
}


def build(workload: Workload) -> Built:
    torch.manual_seed(0)
    return workload.build()


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())
