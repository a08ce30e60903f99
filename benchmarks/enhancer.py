"""An enhancer's first prompt from empty caches, and what twenty other lengths then compile. Weights are synthetic."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from typing import Any

import torch

import wgpui_kernels as kernels
from wgpui_models.enhancer.catalog import ENHANCERS, resolve
from wgpui_models.enhancer.loading import load

FIRST_LENGTH, NEW_TOKENS = 200, 16
OTHER_LENGTHS = [1, 63, 64, 65, 1000, 4097, *random.Random(0).sample(range(201, 1000), 14)]
BATCHES = [2, 5]


def seconds_to_write(model: Any, length: int, batch: int = 1) -> float:
    prompt = torch.randint(model.config.vocab_size, (batch, length), device=model.device)
    started = time.perf_counter()
    model.generate(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False).cpu()
    return time.perf_counter() - started


def measure(model: Any) -> bool:
    """Whether the first prompt compiled all that there was to compile."""
    with kernels.record() as first:
        seconds = seconds_to_write(model, FIRST_LENGTH)
    print(f"first prompt, {FIRST_LENGTH} + {NEW_TOKENS} tokens: {seconds:.1f} s, {len(first.compiles)} compiles")
    for family in sorted({call.family for call in first.calls}):
        print(f"  on {family}: {', '.join(sorted({call.op for call in first.calls if call.family == family}))}")
    with kernels.record() as later:
        for length in OTHER_LENGTHS:
            seconds_to_write(model, length)
        for batch in BATCHES:
            seconds_to_write(model, FIRST_LENGTH, batch)
    compiled = [found.kernel for found in later.compiles]
    print(f"{len(OTHER_LENGTHS)} other lengths and batches of {BATCHES}: {len(compiled)} compiles", *compiled)
    unseen = [seconds_to_write(model, length + 1) for length in OTHER_LENGTHS]  # recording would slow them down
    print(f"a new length + {NEW_TOKENS} tokens: median {statistics.median(unseen) * 1e3:.0f} ms")
    return not compiled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", choices=kernels.FAMILIES, default="triton")
    parser.add_argument("--model", choices=list(ENHANCERS), default="qwen3.5-4b")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {"TRITON_CACHE_DIR": f"{empty}/triton", "WGPUI_HOME": f"{empty}/home"}
        model = load(resolve(f"synthetic:{options.model}")).model
        with kernels.use(options.kernels):
            return int(not measure(model))


if __name__ == "__main__":
    sys.exit(main())
