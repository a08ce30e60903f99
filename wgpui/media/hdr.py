"""Brings HDR video (HLG or PQ, in BT.2020 colours) into the range of an ordinary screen."""

from functools import cache

import numpy as np
from av.video.reformatter import ColorTrc
from PIL import Image, ImageFilter

CURVES = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # BT.2408
KNEE = 0.5  # of white: anything brighter is squeezed into the rest of the range
POINTS = 52  # of the table, on each axis
LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def tone_mapped(pixels: np.ndarray, curve: int) -> np.ndarray:
    """uint8 [H, W, 3]. FFmpeg's scaler can do this too, but takes over ten seconds to set itself up."""
    return np.asarray(Image.fromarray(pixels).filter(_table(curve)))


@cache
def _table(curve: int) -> ImageFilter.Color3DLUT:
    signal = np.moveaxis(np.indices((POINTS,) * 3)[::-1], 0, -1) / (POINTS - 1)  # red changes fastest
    nits = _hlg_nits(signal) if curve == ColorTrc.ARIB_STD_B67 else _pq_nits(signal)
    light = (nits @ TO_BT709.T / WHITE_NITS).clip(0)
    squeezed = np.minimum(light, 1 - (1 - KNEE) ** 2 / (light.clip(KNEE) + 1 - 2 * KNEE))
    return ImageFilter.Color3DLUT(POINTS, (squeezed ** (1 / 2.4)).astype(np.float32))


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """BT.2100."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return HLG_PEAK_NITS * scene * (scene @ LUMINANCE)[..., None] ** 0.2


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    """BT.2100."""
    root = signal ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
