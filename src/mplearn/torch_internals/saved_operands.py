"""Read what a node of autograd's graph has saved."""

from typing import Any

from torch import Tensor


def operands_of(matmul: Any) -> tuple[Tensor, Tensor]:
    """Both must require a gradient, or the node keeps only the other."""
    if hasattr(matmul, "_saved_batch1"):  # baddbmm
        return matmul._saved_batch1.detach(), matmul._saved_batch2.detach()
    return matmul._saved_self.detach(), matmul._saved_mat2.detach()
