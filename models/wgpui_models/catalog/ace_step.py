"""ACE-Step 1.5, which makes music, and the audio starter, which has its architecture."""

from dataclasses import replace

from wgpui_models import starter_audio as starter
from wgpui_models.folders import Pipeline
from wgpui_models.spec import SONG_FIELDS, TRACK_FIELDS, Audio, Defaults, ModelSpec

PARTS = ("tokenizer", "text_encoder", "condition_encoder", "transformer", "vae", "scheduler")
COVER_PARTS = ("audio_tokenizer", "audio_token_detokenizer")

XL_TURBO = {
    "is_turbo": True,
    "model_version": "turbo",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "encoder_hidden_size": 2048,
}
VAE = {"downsampling_ratios": [2, 4, 4, 6, 10], "sampling_rate": 48_000}

AUDIO_STARTER = ModelSpec(
    name="starter-audio",
    title="Audio starter (built in)",
    description="A tiny trained ACE-Step pipeline that needs no download. It plays one pure tone, which holds its "
    "pitch or moves up or down a scale, and nothing else.",
    family="ace_step",
    licence="MIT",
    defaults=Defaults(steps=starter.STEPS, seconds=starter.SECONDS, example_prompt="a high rising tone"),
    audio=Audio(starter.RATE, channels=1, shortest=starter.SHORTEST, longest=starter.LONGEST),
    sound=True,
    parts=PARTS,
    fixed=frozenset({"guidance"}),
    size_bytes=sum(file.stat().st_size for file in starter.FOLDER.glob("*/*")),
    folder=starter.FOLDER,
    words={"pitch": tuple(starter.REGISTERS), "motion": tuple(starter.MOTIONS)},
    architecture=starter.ARCHITECTURE,
)
_MUSIC = Audio(48_000, channels=2, shortest=1, longest=600, trained_from=10, inputs=SONG_FIELDS | TRACK_FIELDS)
XL = ModelSpec(
    name="ace-step-1.5-xl-turbo",
    title="ACE-Step 1.5 XL turbo",
    description="A style prompt and lyrics to as much as ten minutes of music in 8 steps. It also covers a track of "
    "yours, or repaints a span of it.",
    family="ace_step",
    licence="MIT",
    defaults=Defaults(
        steps=8, seconds=60.0, example_prompt="Warm acoustic folk with fingerpicked guitar and a soft female voice"
    ),
    audio=_MUSIC,
    sound=True,
    parts=(*PARTS, *COVER_PARTS),
    optional_parts=COVER_PARTS,
    fixed=frozenset({"guidance"}),
    size_bytes=115 * 10**8,
    repo="ACE-Step/acestep-v15-xl-turbo-diffusers",
    architecture={"condition_encoder": {}, "transformer": XL_TURBO, "vae": VAE} | {part: {} for part in COVER_PARTS},
)
ROWS = (AUDIO_STARTER, XL)


def _like(found: Pipeline) -> ModelSpec:
    denoiser, vae = found.config("transformer"), found.config("vae")
    if starter.ARCHITECTURE["transformer"].items() <= denoiser.items():
        return AUDIO_STARTER
    audio = replace(_MUSIC, rate=int(vae.get("sampling_rate", 44_100)), channels=int(vae.get("audio_channels", 2)))
    if audio.rate < 1 or audio.channels not in (1, 2):
        raise ValueError("the VAE must have a sampling rate, and one or two channels")
    spec = replace(XL, audio=audio, parts=(*PARTS, *filter(found.has, COVER_PARTS)))
    if denoiser.get("is_turbo") or denoiser.get("model_version") == "turbo":
        return spec
    return replace(spec, fixed=frozenset(), defaults=replace(spec.defaults, steps=50, guidance=7.0))


PIPELINES = {"AceStepPipeline": _like}
