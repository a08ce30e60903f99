"""The denoiser of Wan 2.1 and 2.2."""

from collections.abc import Iterable
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import (
    WanAttention,
    WanAttnProcessor,
    WanTimeTextImageEmbedding,
    WanTransformerBlock,
)
from diffusers.utils import apply_lora_scale
from torch import Tensor, nn

import wgpui_kernels as kernels
from wgpui_kernels.ops.linear import linear
from wgpui_kernels.ops.modulated_norm import gated_add
from wgpui_models.routing.binding import (
    RoutedProcessor,
    Routes,
    Unknown,
    expect,
    has_hooks,
    is_routed,
    routed,
    runs_stock,
)
from wgpui_models.routing.convolution import unpadded_convolution
from wgpui_models.routing.denoiser import SHARED_FORWARDS, Context, Projection, Rope, attend

Transformer = Any  # WanTransformer3DModel, whose attributes mypy cannot see
TEXT_TOKENS = 512  # whatever comes before them in the context is the start image's


class RoutedWanAttnProcessor(RoutedProcessor, WanAttnProcessor):
    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        # A backend that the user chose is theirs to keep. Wan's own blocks pass no mask.
        backend = self._attention_backend or _AttentionBackendRegistry._active_backend
        unusual = (
            backend != AttentionBackendName.NATIVE or self._parallel_config is not None or attention_mask is not None
        )
        if attn.add_k_proj is not None and encoder_hidden_states is not None:
            unusual |= encoder_hidden_states.shape[1] < TEXT_TOKENS  # stock then splits the context its own way
        if unusual or runs_stock(attn, hidden_states, encoder_hidden_states):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)
        rope = None
        if rotary_emb is not None:  # the stock tables repeat each angle for both members of its pair
            rope = Rope(rotary_emb[0][..., 0::2].contiguous(), rotary_emb[1][..., 1::2].contiguous())
        query, key, value = _projections(attn)
        tokens = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        contexts = [Context(tokens, key, value, rope)]
        if attn.add_k_proj is not None:
            contexts = [Context(tokens[:, -TEXT_TOKENS:], key, value)]
            if tokens.shape[1] > TEXT_TOKENS:
                contexts.append(Context(tokens[:, :-TEXT_TOKENS], *_image_projections(attn)))
        return attend(hidden_states, query, contexts, attn.to_out[0], attn.inner_dim // attn.heads, rope)


def _parts(layer: nn.Module, width: int, *norms: nn.Module | None) -> list[Projection]:
    return [Projection(layer, norm, slice(index * width, (index + 1) * width)) for index, norm in enumerate(norms)]


def _projections(attn: WanAttention) -> list[Projection]:
    """A fused layer starts as a copy of the separate ones, but a LoRA may since have changed only it."""
    if not attn.fused_projections:
        return [Projection(attn.to_q, attn.norm_q), Projection(attn.to_k, attn.norm_k), Projection(attn.to_v)]
    if attn.is_cross_attention:
        return [Projection(attn.to_q, attn.norm_q), *_parts(attn.to_kv, attn.inner_dim, attn.norm_k, None)]
    return _parts(attn.to_qkv, attn.inner_dim, attn.norm_q, attn.norm_k, None)


def _image_projections(attn: Any) -> tuple[Projection, Projection]:
    if attn.fused_projections:
        key, value = _parts(attn.to_added_kv, attn.inner_dim, attn.norm_added_k, None)
        return key, value
    return Projection(attn.add_k_proj, attn.norm_added_k), Projection(attn.add_v_proj)


def _run_block(
    block: WanTransformerBlock, x: Tensor, context: Tensor, temb: Tensor, rotary_emb: Any, rows: Tensor | None
) -> Tensor:
    shift, scale, gate, ff_shift, ff_scale, ff_gate = (block.scale_shift_table + temb.float()).unbind(1)
    update = block.attn1(block.norm1(x, scale=scale, shift=shift, rows=rows), None, None, rotary_emb)
    if isinstance(block.norm2, nn.Identity):
        x = normed = gated_add(x, update, gate, rows=rows)
    else:
        x, normed = block.norm2(x, add=(update, gate), rows=rows)
    update = block.attn2(normed, context, None, None)
    x, normed = block.norm3(x, add=(update, None), scale=ff_scale, shift=ff_shift, rows=rows)
    del update  # the feed-forward is the peak of memory
    return gated_add(x, block.ffn(normed), ff_gate, rows=rows)


@routed
def _block(
    self: WanTransformerBlock,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: tuple[Tensor, Tensor],
    rows: Tensor | None = None,
) -> Tensor:
    """`temb` is as stock passes it, or else [timesteps, 6, width] with `rows` giving each token's timestep."""
    if temb.ndim == 4:
        temb = temb.expand(*hidden_states.shape[:2], -1, -1).flatten(0, 1)

    def rehearse() -> None:
        if not has_hooks(list(self.modules())[1:]):
            angles, row = tuple(table[:, :1] for table in rotary_emb), None if rows is None else rows[:, :1]
            _run_block(self, hidden_states[:, :1], encoder_hidden_states, temb[:1], angles, row)

    kernels.compile_ahead((WanTransformerBlock, hidden_states.shape[-1], rows is None), hidden_states, rehearse)
    return _run_block(self, hidden_states, encoder_hidden_states, temb, rotary_emb, rows)


@routed
def _conditions(
    self: WanTimeTextImageEmbedding,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    timestep_seq_len: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    waves = self.timesteps_proj(timestep)
    if timestep_seq_len is not None:
        waves = waves.unflatten(0, (-1, timestep_seq_len))
    dtype = next(self.time_embedder.parameters()).dtype
    temb = self.time_embedder(waves.to(dtype) if dtype.is_floating_point else waves).type_as(encoder_hidden_states)
    image = encoder_hidden_states_image
    if image is not None:
        if self.image_embedder is None:
            raise ValueError("this Wan model has no image embedder, so it cannot take encoder_hidden_states_image")
        image = self.image_embedder(image)
    return temb, linear(self.act_fn(temb), self.time_proj), self.text_embedder(encoder_hidden_states), image


def _distinct_timesteps(timestep: Tensor, batch: int) -> tuple[Tensor, Tensor | None]:
    """A timestep per token has only a few values: embed each once, and say which one each token has."""
    if timestep.ndim < 2 or timestep.shape[1] == 1:
        return timestep.flatten(), None
    timestep = timestep.expand(batch, -1)
    if torch.compiler.is_compiling() or (timestep.is_cuda and torch.cuda.is_current_stream_capturing()):
        return timestep.flatten(), None  # neither can wait for the number of values
    values, rows = torch.unique(timestep, return_inverse=True)
    return values, rows.int()


def _denoise(
    model: Transformer,
    blocks: Iterable[nn.Module],
    latent: Tensor,
    timesteps: Tensor,
    rows: Tensor | None,
    text: Tensor,
    image: Tensor | None,
) -> Tensor:
    rotary_emb = model.rope(latent)
    x = model.patch_embedding(latent)
    grid = x.shape[2:]
    x = x.flatten(2).transpose(1, 2).contiguous()
    temb, modulation, text, image = model.condition_embedder(timesteps, text, image)
    context = text if image is None else torch.cat([image, text], 1)
    modulation = modulation.unflatten(1, (6, -1))
    for block in blocks:
        if rows is not None and is_routed(block):
            x = block(x, context, modulation, rotary_emb, rows=rows)
        else:  # a block that someone has wrapped since may know only the stock arguments
            x = block(x, context, modulation if rows is None else modulation[rows], rotary_emb)
    shift, scale = (model.scale_shift_table.to(temb.device) + temb[:, None]).unbind(1)
    x = linear(model.norm_out(x, scale=scale, shift=shift, rows=rows), model.proj_out)
    patches = x.reshape(len(x), *grid, *model.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return patches.flatten(6, 7).flatten(4, 5).flatten(2, 3)


@routed
@apply_lora_scale("attention_kwargs")
def _transformer(
    self: Transformer,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    return_dict: bool = True,
    attention_kwargs: dict[str, Any] | None = None,
) -> Transformer2DModelOutput | tuple[Tensor]:
    timesteps, rows = _distinct_timesteps(timestep, len(hidden_states))
    inputs = hidden_states, timesteps, rows, encoder_hidden_states, encoder_hidden_states_image

    def rehearse() -> None:
        around_blocks = [module for child in self.children() if child is not self.blocks for module in child.modules()]
        if not has_hooks(around_blocks):  # a block that is hooked rehearses by itself, once its weights are there
            _denoise(self, [] if has_hooks(self.blocks[0].modules()) else self.blocks[:1], *inputs)

    constants = WanTransformer3DModel, self.scale_shift_table.shape[-1], hidden_states.shape[1], rows is None
    kernels.compile_ahead(constants, hidden_states, rehearse)
    sample = _denoise(self, self.blocks, *inputs)
    return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


FORWARDS = SHARED_FORWARDS | {
    WanTransformer3DModel: _transformer,
    WanTransformerBlock: _block,
    WanTimeTextImageEmbedding: _conditions,
    nn.Conv3d: unpadded_convolution,
}


def routes(model: Transformer) -> Routes:
    if getattr(model, "_parallel_config", None) is not None:
        raise Unknown("it is split across GPUs by context parallelism")
    expect(model.norm_out, FP32LayerNorm)
    found = Routes({module: FORWARDS[type(module)] for module in model.modules() if type(module) in FORWARDS})
    for index, block in enumerate(model.blocks):
        expect(block, WanTransformerBlock)
        expect(block.norm1, FP32LayerNorm)
        expect(block.norm2, FP32LayerNorm, nn.Identity)
        expect(block.norm3, FP32LayerNorm)
        for name, attn in (("attn1", block.attn1), ("attn2", block.attn2)):
            expect(attn, WanAttention)
            for norm in (attn.norm_q, attn.norm_k, getattr(attn, "norm_added_k", attn.norm_k)):
                expect(norm, nn.RMSNorm)
            if type(attn.processor) is WanAttnProcessor:
                found.processors[attn] = RoutedWanAttnProcessor(attn.processor)
            elif not isinstance(attn.processor, RoutedProcessor):
                found.left_stock[f"blocks.{index}.{name}"] = (
                    f"it has its own processor, {type(attn.processor).__name__}"
                )
    return found


MODELS = {WanTransformer3DModel: routes}
