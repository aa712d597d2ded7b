import torch
from torch import nn

from tests.support import WIDTH, SwiGLU

INT4 = {"weights": "int4"}


class Tiny(nn.Module):
    """A tied head, siblings, a transposed weight, a small layer and a buffer outside the state dict."""

    def __init__(self, hidden=300):
        super().__init__()
        self.table, self.mlp = nn.Embedding(270, WIDTH), SwiGLU(hidden=hidden)
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH) / 16)
        self.small, self.head = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 270, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.arange(WIDTH) / WIDTH, persistent=False)

    def forward(self, ids):
        x = self.mlp(self.table(ids) + self.shift) @ self.matrix
        return self.head(x + self.small(x)) / 16


def ids(count=5):
    return torch.arange(count) * 53 % 270


def empty(make=Tiny, *arguments):
    with torch.device("meta"):
        return make(*arguments)


def values(model):
    return {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in model.state_dict().items()}


def assert_same_values(model, other):
    torch.testing.assert_close(
        values(model), other if isinstance(other, dict) else values(other), rtol=0, atol=0
    )
