import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from support import tiny_pipelines
from wgpui_models import placement
from wgpui_models.catalog import CATALOG, resolve
from wgpui_models.generation import generate
from wgpui_models.loading import _footprint, job_of, load
from wgpui_models.placement import GIB, Footprint, Placement, choose
from wgpui_models.request import Request, settle

GB = 10**9
WEIGHTS = {
    "wan2.1-t2v-1.3b": {"transformer": 2.9 * GB, "vae": 0.5 * GB},
    "wan2.2-ti2v-5b": {"transformer": 10 * GB, "vae": 2.8 * GB},
    "wan2.1-t2v-14b": {"transformer": 28.6 * GB, "vae": 0.5 * GB},
    "wan2.2-t2v-a14b": {"transformer": 28.6 * GB, "transformer_2": 28.6 * GB, "vae": 0.5 * GB},
    "ltx-video-0.9.5": {"text_encoder": 9.5 * GB, "transformer": 3.9 * GB, "vae": 2.5 * GB},
    "ltx-2.3-distilled": {"text_encoder": 24.4 * GB, "connectors": 6.3 * GB, "transformer": 38 * GB, "vae": 3.2 * GB},
    "kandinsky-6-lite": {"text_encoder": 16.8 * GB, "transformer": 6.4 * GB, "vae": 2.2 * GB},
}


@pytest.mark.parametrize(
    ("model", "card_gib", "size", "expected"),
    [
        ("wan2.1-t2v-1.3b", 8, {}, Placement.TAKE_TURNS),
        ("wan2.1-t2v-1.3b", 8, {"width": 480, "height": 272}, Placement.STREAM_ENCODERS),
        ("wan2.1-t2v-1.3b", 12, {}, Placement.STREAM_ENCODERS),
        ("wan2.1-t2v-1.3b", 24, {}, Placement.GPU),
        ("wan2.2-ti2v-5b", 12, {}, Placement.STREAM_BLOCKS),
        ("wan2.2-ti2v-5b", 24, {}, Placement.TAKE_TURNS),
        ("wan2.1-t2v-14b", 24, {}, Placement.STREAM_BLOCKS),
        ("wan2.1-t2v-14b", 80, {}, Placement.GPU),
        ("wan2.2-t2v-a14b", 48, {}, Placement.TAKE_TURNS),
        ("wan2.2-t2v-a14b", 80, {}, Placement.GPU),
        ("ltx-video-0.9.5", 16, {}, Placement.STREAM_ENCODERS),
        ("ltx-2.3-distilled", 24, {}, Placement.STREAM_BLOCKS),
        ("ltx-2.3-distilled", 80, {}, Placement.GPU),
        ("ltx-2.3-distilled", 80, {"options": {"stages": "2"}}, Placement.STREAM_ENCODERS),
        ("kandinsky-6-lite", 24, {}, Placement.TAKE_TURNS),
        ("kandinsky-6-lite", 80, {}, Placement.GPU),
    ],
)
def test_published_models_on_common_cards(model, card_gib, size, expected):
    job = job_of(settle(Request(model, "a cat", **size)).request)
    footprint = _footprint(CATALOG[model], {"text_encoder": 11.4 * GB} | WEIGHTS[model], job)
    assert choose(footprint, (card_gib - 1) * GIB) is expected  # the desktop and CUDA's context take about 1 GiB


sizes = st.integers(0, 40 * GIB)


@settings(derandomize=True, database=None, deadline=None)
@given(st.builds(Footprint, sizes, st.tuples(sizes) | st.tuples(sizes, sizes), sizes, sizes, sizes), sizes, sizes)
def test_what_is_placed_fits_and_more_memory_is_never_slower(footprint, free, more):
    chosen = choose(footprint, free)
    weights = {"encoder": footprint.encoders, "denoiser": sum(footprint.denoisers), "vae": footprint.vae}
    kept = sum(size for role, size in weights.items() if chosen.keeps_on_device(role))
    if chosen is not Placement.STREAM_BLOCKS:
        assert max(kept, *footprint.denoisers) + footprint.denoising <= free
    assert list(Placement).index(choose(footprint, free + more)) <= list(Placement).index(chosen)


@pytest.mark.parametrize("kind", ["i2v", "ti2v", "t2v_a14b"])
def test_every_placement_gives_the_same_video(kind):
    spec = resolve(tiny_pipelines.folder(kind))
    loaded = load(spec, dtype=torch.float32, pin=Placement.STREAM_BLOCKS)
    assert all(weight.is_meta for weight in loaded.pipe.transformer.blocks.parameters())
    request = Request(spec.name, "red", seed=1, **tiny_pipelines.SMALL)
    image = None if spec.start_image == "refused" else Image.linear_gradient("L")
    streamed = generate(loaded, request, image).frames
    for where in (Placement.TAKE_TURNS, Placement.STREAM_ENCODERS, Placement.STREAM_BLOCKS, Placement.GPU):
        loaded.place(where)
        assert np.abs(generate(loaded, request, image).frames.astype(int) - streamed).max() <= 1
    assert not any(hasattr(part, "_hf_hook") for model in loaded.modules().values() for part in model.modules())
    assert loaded.pipe.text_encoder.shared.weight is loaded.pipe.text_encoder.encoder.embed_tokens.weight


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_models_that_take_turns_leave_the_gpu():
    device = torch.device("cuda", torch.cuda.current_device())
    modules = {"denoiser": nn.Linear(4, 4), "vae": nn.Linear(4, 4)}
    placement.apply(Placement.TAKE_TURNS, modules, {name: name for name in modules}, device)
    for turn in ("vae", "denoiser", "vae"):
        modules[turn](torch.ones(4, device=device))
        assert [name for name, module in modules.items() if module.weight.is_cuda] == [turn]
    placement.end_turn(modules)
    assert not any(module.weight.is_cuda for module in modules.values())
