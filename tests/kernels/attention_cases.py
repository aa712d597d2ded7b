"""Random attention problems, and the check against the specification, for both targets."""

from typing import NamedTuple

import torch

from qcompile.attention import CODE_DTYPES, AttentionSpec, attend

FP8 = torch.float8_e4m3fn


class Case(NamedTuple):
    stored: torch.dtype
    group: int
    mask: torch.dtype | None
    depth: int = 64
    value_depth: int = 64
    dtype: torch.dtype = torch.float32
    is_causal: bool = False
    heads_first: bool = False

    @property
    def spec(self):
        dtypes = {"queries": self.dtype, "keys": self.stored, "values": self.stored}
        if self.stored in CODE_DTYPES:
            dtypes |= {"key_scales": torch.bfloat16, "value_scales": torch.bfloat16}
        if self.mask:
            dtypes["mask"] = self.mask
        sizes = self.depth, self.value_depth, self.group, self.depth**-0.5
        return AttentionSpec(*sizes, self.is_causal, tuple(dtypes.items()), self.dtype, self.heads_first)

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self)


COVERING = [
    Case(torch.int8, 3, torch.bool),
    Case(FP8, 7, torch.bool, depth=40, value_depth=27, heads_first=True),
    Case(torch.bfloat16, 4, None, depth=128, value_depth=128, dtype=torch.bfloat16, is_causal=True),
    Case(torch.float32, 1, torch.float32, depth=21, value_depth=80),
    Case(torch.float16, 2, None, dtype=torch.float16),
]

MASKS = ("used part", "left padding", "holes by head")


def random_tensors(case, batch, groups, queries, keys, mask="used part"):
    heads = groups * case.group
    tensors = [torch.randn(batch, queries, heads, case.depth).to(case.dtype).transpose(1, 2)]
    for depth in (case.depth, case.value_depth):
        size = 40 if case.stored in CODE_DTYPES else 1
        tensors.append((torch.randn(batch, groups, keys, depth) * size).clamp(-127, 127).to(case.stored))
    if case.stored in CODE_DTYPES:
        tensors += [(torch.rand(batch, groups, keys, 1) / 20).bfloat16() for _ in range(2)]
    if case.mask:
        places = torch.arange(keys)
        seen = (places <= torch.arange(queries)[:, None] + keys * 2 // 3 - queries // 2)[None, None]
        if mask == "left padding":
            seen = seen & (places >= torch.randint(keys + 1, (batch, 1, 1, 1)))
        elif mask == "holes by head":
            seen = torch.rand(1, heads, 1, keys) < 0.5
        bias = torch.randn(seen.shape).masked_fill(~seen, -torch.inf)
        tensors.append(seen if case.mask == torch.bool else bias.to(case.mask))
    return tensors


def assert_attends(results, case, tensors, rounding=0.0):
    """`rounding` is for kernels that multiply in 16 bits."""
    (expected,) = attend(tensors, case.spec.key)
    precision = max(torch.finfo(case.dtype).eps, 1e-5)
    torch.testing.assert_close(results[0], expected, rtol=precision, atol=2e-5 + rounding, equal_nan=True)
