"""How a Triton program finds its sequence. The blocks of tokens are those that `sequences.block_count` counts."""

import triton
import triton.language as tl


@triton.jit
def sequence_span(offsets_ptr: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A sequence's first token row, its length and its first block. Wrong offsets stay inside the tensors."""
    if offsets_ptr is None:
        start, length = sequence.to(tl.int64) * tokens, tokens
        first_block = sequence * tl.cdiv(tokens, BLOCK)
    else:
        first = tl.minimum(tl.maximum(tl.load(offsets_ptr + sequence), 0), tokens)
        stop = tl.minimum(tl.maximum(tl.load(offsets_ptr + sequence + 1), first), tokens)
        start, length, first_block = first.to(tl.int64), stop - first, first // BLOCK + sequence
    return start, length, first_block


@triton.jit
def block_span(
    offsets_ptr: tl.tensor, block: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """A block's sequence, that one's first token row and length, and the block's place in it: past the end if spare."""
    if offsets_ptr is None:
        sequence = block // tl.cdiv(tokens, BLOCK)
    else:
        sequence, beyond = block * 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(offsets_ptr + middle) // BLOCK + middle <= block
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start, length, first_block = sequence_span(offsets_ptr, sequence, tokens, BLOCK)
    return sequence, start, length, tl.maximum(block - first_block, 0) * BLOCK
