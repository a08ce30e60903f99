"""What the language models' layers share. They take any number of tokens, on transformers' own masks and cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import wgpui_kernels as kernels
from wgpui_kernels.dispatch import run_outside
from wgpui_kernels.ops.attention import ATTENTION, attention
from wgpui_kernels.ops.linear import linear, linear_by_weight
from wgpui_kernels.ops.modulated_norm import modulated_norm
from wgpui_kernels.ops.pointwise import swiglu_
from wgpui_models.routing.binding import Forward, has_hooks, routed, stock_forward
from wgpui_models.routing.projections import Rope

# (attention layer, q, k, rope): from the projections to q, k and any gate, as [batch, tokens, heads, head_dim].
# It rotates them where they lie.
Heads = Callable[[Any, Tensor, Tensor, Rope], tuple[Tensor, Tensor, Tensor | None]]


def rope_of(cos: Tensor, sin: Tensor) -> Rope:
    """transformers' tables hold each angle twice."""
    pairs = cos.shape[-1] // 2
    return Rope(cos[:, :, None, :pairs].contiguous(), sin[:, :, None, :pairs].contiguous(), interleaved=False)


def rms_norm(x: Tensor, **options: Any) -> Tensor:
    if x.ndim == 3:
        return modulated_norm(x, rms=True, **options)
    return modulated_norm(x.reshape(1, -1, x.shape[-1]), rms=True, **options).view(x.shape)


def takes_cache(cache: Cache | None) -> bool:
    """Other caches have rules of their own, or are there to be compiled."""
    return (cache is None or type(cache) is DynamicCache) and not torch.compiler.is_compiling()


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """k and v are [batch, heads, tokens, head_dim], as the cache has them."""
    args = q, k.transpose(1, 2), v.transpose(1, 2)
    if mask is None:  # a whole prompt, or one token after it
        return attention(*args, causal=q.shape[1] == k.shape[2], scale=layer.scaling)

    def masked() -> Tensor:
        return sdpa_attention_forward(layer, q.transpose(1, 2), k, v, mask, scaling=layer.scaling)[0]

    cost = ATTENTION.cost(*args, None, True, -1, layer.scaling)
    return run_outside(ATTENTION.name, "transformers gave it a mask for each query", cost, q.device, masked)


def attention_forward(heads: Heads) -> Forward:
    @routed
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        usual = self.config._attn_implementation == "sdpa" and not (self.training and self.attention_dropout)
        if not (usual and takes_cache(cache) and kwargs.get("is_causal") is not False) or "past_key_values" in kwargs:
            named = kwargs if cache is None else kwargs | {"cache": cache}
            return stock_forward(self, hidden_states, position_embeddings, attention_mask, **named)
        q, k, v = (linear(hidden_states, layer) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k, gate = heads(self, q, k, rope_of(*position_embeddings))
        k, v = k.transpose(1, 2), v.view(k.shape).transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        attended = _attend(self, q, k, v, attention_mask)
        if gate is not None:
            attended.mul_(gate.sigmoid())
        return linear(attended.flatten(2), self.o_proj), None

    return forward


@routed
def feed_forward(self: Any, x: Tensor) -> Tensor:
    return linear(swiglu_(linear(x, self.up_proj), linear(x, self.gate_proj)), self.down_proj)


@routed
def logits(self: nn.Linear, input: Tensor) -> Tensor:
    return linear_by_weight(input, self.weight, self.bias)


def mixer_of(layer: Any) -> Any:
    """What carries earlier tokens into a decoder layer: attention, or the delta rule."""
    return layer._modules.get("self_attn") or layer.linear_attn


def layers_of(text: Any) -> list[Any]:
    return list(text.layers)[: text.config.num_hidden_layers]


def rehearse_prompt(text: Any) -> tuple[list[Any], DynamicCache]:
    """Run one decoder layer of each kind. Returns those layers, and the cache that they filled."""
    layers = list({type(mixer_of(layer)): layer for layer in layers_of(text)}.values())
    like, cache = text.embed_tokens.weight, DynamicCache(config=text.config)
    tokens, table = like.new_zeros(1, 2, like.shape[1]), like.new_zeros(1, 2, 2 * len(text.rotary_emb.inv_freq))
    for layer in layers:
        layer(tokens, position_embeddings=(table, table), cache=cache)
    return layers, cache


@routed
def text_model(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock code makes the masks and calls the layers, once their compiles have started together."""

    def rehearse() -> None:
        if not has_hooks(list(self.modules())[1:]):
            rehearse_prompt(self)

    like = self.embed_tokens.weight
    kernels.compile_ahead((self.config.model_type, like.shape), like, rehearse)
    return stock_forward(self, *args, **kwargs)
