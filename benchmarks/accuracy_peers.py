"""Other tools' rounding rules, from their own packages. Each rewrites a linear layer and gives its bits."""

from collections.abc import Callable

import torch
from torch import nn

INT4_GROUP = 64
"""With a 16-bit scale and a 16-bit offset, 4.5 bits a weight."""


def llama_cpp(kind: str) -> Callable[[nn.Linear], float]:
    """With inputs in float, which is a little better than llama.cpp does."""

    def rewrite(layer: nn.Linear) -> float:
        import gguf

        type = gguf.GGMLQuantizationType[kind]
        blocks = gguf.quantize(layer.weight.numpy(), type)
        layer.weight.copy_(torch.from_numpy(gguf.dequantize(blocks, type)))
        return 8 * blocks.nbytes / layer.weight.numel()

    return rewrite


def torchao_int4(layer: nn.Linear) -> float:
    from torchao.quantization import utils

    weight = layer.weight.bfloat16()
    grid = utils.get_groupwise_affine_qparams(weight, 4, INT4_GROUP)
    codes = utils.groupwise_affine_quantize_tensor_from_qparams(weight, *grid, 4, INT4_GROUP)
    layer.weight.copy_(utils.groupwise_affine_dequantize_tensor_from_qparams(codes, *grid, 4, INT4_GROUP))
    return 4 + 32 / INT4_GROUP


def torchao_int8(layer: nn.Linear) -> float:
    """Dynamic, as our default is. Its integer product is slow on some CPUs, so the codes meet in float."""
    from torchao.quantization import Int8Tensor, PerRow

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        return Int8Tensor.from_hp(tensor.flatten(0, -2), PerRow()).dequantize().view_as(tensor)

    layer.weight.copy_(rounded(layer.weight))
    layer.register_forward_pre_hook(lambda _, arguments: rounded(arguments[0].contiguous()))
    return 8 + 32 / layer.in_features


def hqq_int4(layer: nn.Linear) -> float:
    from hqq.core.quantize import Quantizer

    settings = {"nbits": 4, "group_size": INT4_GROUP, "axis": 1, "round_zero": True, "optimize": True}
    codes, grid = Quantizer.quantize(layer.weight, **settings, bitpack=False, device="cpu")
    layer.weight.copy_(((codes - grid["zero"]) * grid["scale"]).view_as(layer.weight))
    return 4 + 32 / INT4_GROUP


PEERS = {
    "llama.cpp Q4_0": llama_cpp("Q4_0"),
    "torchao int4": torchao_int4,
    "hqq package": hqq_int4,
    "llama.cpp Q8_0": llama_cpp("Q8_0"),
    "torchao int8": torchao_int8,
}
