from typing import Any

from torch import Tensor

from wgpui_kernels.declaration import Config
from wgpui_kernels.ops.attention_8bit.torch_impl import rotated
from wgpui_kernels.optional.attention_backends.calls import attend, beyond


def refusal(q: Tensor, *rest: Any) -> str | None:
    return beyond("SageAttention", q, 128)


def run(config: Config, *args: Any) -> Tensor:
    return attend("sage", *rotated(*args), args[2])
