"""The only package that uses private torch APIs, so that a new torch release has one place to break."""

import torch


def cpu_has_avx512_vnni() -> bool:
    return torch.cpu._is_vnni_supported()
