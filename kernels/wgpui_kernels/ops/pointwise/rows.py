from torch import Tensor

from wgpui_kernels.ops.layout import is_aligned, stride_unit


def row_stride(tensor: Tensor) -> int | None:
    """The one stride that leads from each row to the next, or None where the kernel cannot step through them."""
    axes = [axis for axis in range(tensor.ndim - 1) if tensor.shape[axis] > 1]
    stride = expected = tensor.stride(axes[-1]) if axes else tensor.shape[-1]
    for axis in reversed(axes):
        if tensor.stride(axis) != expected:
            return None
        expected *= tensor.shape[axis]
    return stride if stride >= tensor.shape[-1] and is_aligned(tensor, stride_unit(tensor.shape[-1])) else None
