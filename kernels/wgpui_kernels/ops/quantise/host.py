from typing import Any

import torch
from torch import Tensor

from wgpui_kernels.declaration import Config
from wgpui_kernels.launch import Launch
from wgpui_kernels.ops.layout import ceil_div, dense, power_of_two
from wgpui_kernels.ops.quantise import blank_rows
from wgpui_kernels.ops.quantise.kernel import quantise_rows
from wgpui_kernels.ops.tiles import row_candidates, too_wide
from wgpui_kernels.targets import Target


def refusal(target: Target, x: Tensor, *rest: Any) -> str | None:
    return too_wide(x.shape[-1])


def reservation(target: Target, large: bool, *args: Any) -> None:
    return None


def _head(width: int) -> int:
    return power_of_two(width + 1) // 2


def candidates(target: Target, x: Tensor, *rest: Any) -> list[Config]:
    return row_candidates(_head(x.shape[-1]))


def prepare(config: Config, x: Tensor, gelu: str, kind: torch.dtype) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    width, outputs = x.shape[-1], blank_rows(x, kind)
    rows, head = x.numel() // width, _head(width)
    tail = power_of_two(width - head) if width > head else 0
    constants = {"WIDTH": width, "HEAD": head, "TAIL": tail, "GELU": gelu, **config}
    return outputs, [Launch(quantise_rows, ceil_div(rows, config["ROWS"]), (dense(x), *outputs, rows), constants)]
