"""Sends a diffusers model's conv, norm, RoPE and attention calls through the dispatch, and back again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from diffusers import AutoencoderKLWan, DiffusionPipeline, WanTransformer3DModel
from torch import nn

from wgpui_models.routing import binding, filters, wan_denoiser, wan_vae
from wgpui_models.routing.binding import Routes, Unknown

FAMILIES: dict[type, Callable[[Any], Routes]] = {
    WanTransformer3DModel: wan_denoiser.routes,
    AutoencoderKLWan: wan_vae.routes,
}


@dataclass
class RouteReport:
    routed: list[str] = field(default_factory=list)
    left_stock: dict[str, str] = field(default_factory=dict)  # name: why


def _models(target: DiffusionPipeline | nn.Module) -> dict[str, nn.Module]:
    if isinstance(target, nn.Module):
        named = {type(target).__name__: target}
    elif hasattr(target, "components"):
        named = {name: part for name, part in target.components.items() if isinstance(part, nn.Module)}
    else:
        raise TypeError(f"expected a diffusers pipeline or model, not {type(target).__name__}")
    return {name: getattr(model, "_orig_mod", model) for name, model in named.items()}  # under torch.compile's wrapper


def route(target: DiffusionPipeline | nn.Module) -> RouteReport:
    """Route a pipeline's models, or one model. What the routing doesn't know stays stock, and is reported."""
    report = RouteReport()
    for name, model in _models(target).items():
        try:
            if type(model) not in FAMILIES:
                raise Unknown(f"there is no routing for {type(model).__name__}")
            routes = FAMILIES[type(model)](model)
            binding.install(routes)
        except Unknown as unknown:
            report.left_stock[name] = str(unknown)
        else:
            report.routed.append(name)
            report.left_stock |= {f"{name}.{part}": why for part, why in routes.left_stock.items()}
    return report


def unroute(target: DiffusionPipeline | nn.Module) -> None:
    """The stock model again, bit for bit. Offloading and other hooks stay as they are."""
    for model in _models(target).values():
        filters.forget(model)
        binding.remove(model)
