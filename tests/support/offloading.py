"""The ways in which users offload a model, and the ops that a call still meets."""

import accelerate
from diffusers.hooks import apply_group_offloading

import wgpui_kernels as kernels
from support.kernel_checks import DEVICE, ON_GPU

OFFLOADS = {
    "sequential": lambda model: accelerate.cpu_offload(model, DEVICE, offload_buffers=True),
    "model": lambda model: accelerate.cpu_offload_with_hook(model, DEVICE),
    "blocks": lambda model: apply_group_offloading(model, DEVICE, num_blocks_per_group=1),
    "leaves": lambda model: apply_group_offloading(model, DEVICE, offload_type="leaf_level", use_stream=ON_GPU),
}


def recorded(work):
    with kernels.record() as log:
        return work(), [call.op for call in log.calls]
