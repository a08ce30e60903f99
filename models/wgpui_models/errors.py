"""The ways a job ends without a result. Each message is written for the user."""

from typing import Any


class Refusal(Exception):
    """The request cannot be served as it stands. The message names the cause and, where there is one, the fix."""


class Cancelled(Exception):
    """The user stopped the job. A loaded model stays usable."""


class GenerationFailed(Exception):
    """The model ran but gave no usable result. `latents` holds the denoised latents if only the decode failed."""

    latents: Any = None
