"""A model's sound, and the checks that it passes before anyone hears it. Imports no torch."""

from dataclasses import dataclass

import numpy as np

from wgpui_models.errors import GenerationFailed

SILENCE = 1e-4  # -80 dB
CEILING = 10 ** (-1 / 20)  # a decibel of room for a lossy codec's overshoot
MAX_MISMATCH_S = 0.1  # a model's sound ends on its own grid of 23 or 40 ms, not on the video's
FADE_S = 0.005


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # float32 [channels, samples], where 1 is full scale
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples.shape[1] / self.rate

    @property
    def peak(self) -> float:
        return float(np.abs(self.samples).max())


def finished(sound: Sound, seconds: float) -> Sound:
    """Exactly this long, and turned down if its peaks would clip. The start stays where it is."""
    if abs(sound.seconds - seconds) > MAX_MISMATCH_S:
        raise GenerationFailed(
            f"The model made {sound.seconds:.2f} s of sound, not {seconds:.2f} s. "
            "The rates in the config.json of its audio VAE or its vocoder may be wrong."
        )
    if np.ptp(sound.samples, axis=1).max() < SILENCE:
        raise GenerationFailed("The sound came out silent. The model's weights may be damaged.")
    count = round(seconds * sound.rate)
    kept = sound.samples[:, :count] * np.float32(min(1, CEILING / sound.peak))
    fade = min(round(FADE_S * sound.rate), kept.shape[1])  # or the cut would click
    kept[:, kept.shape[1] - fade :] *= np.linspace(1, 0, fade, dtype=np.float32)
    return Sound(np.pad(kept, ((0, 0), (0, count - kept.shape[1]))), sound.rate)
