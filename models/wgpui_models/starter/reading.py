"""Read from a video's frames what the starter drew."""

from typing import NamedTuple

import numpy as np

from wgpui_models import starter

LEAST_CONTRAST = 100  # of 255, in the channel that differs most from the background
LEAST_AREA, MOST_AREA = 0.01, 0.25  # of a frame
LEAST_TRAVEL = 0.15  # of the frame's side
BOX_FILLED = {"circle": np.pi / 4, "square": 1.0, "triangle": 0.5}


class Scene(NamedTuple):
    """None stands for what could not be seen."""

    colour: str | None
    shape: str | None
    direction: str | None


def read_scene(frames: np.ndarray) -> Scene:
    """`frames` is uint8 [T, H, W, 3]. Every frame must show one small bright shape, of the same colour."""
    masks = np.abs(frames.astype(np.int16) - starter.BACKGROUND).max(axis=-1) > LEAST_CONTRAST
    areas = masks.mean(axis=(1, 2))
    if areas.min() < LEAST_AREA or areas.max() > MOST_AREA:
        return Scene(None, None, None)

    colours = {_nearest_colour(frame[mask].mean(axis=0)) for frame, mask in zip(frames, masks, strict=True)}
    points = [np.argwhere(mask)[:, ::-1] for mask in masks]  # x, y
    filled = np.median([len(xy) / np.prod(np.ptp(xy, axis=0) + 1) for xy in points])
    shape = min(BOX_FILLED, key=lambda name: abs(BOX_FILLED[name] - filled)) if filled > 0.35 else None

    travel = (points[-1].mean(axis=0) - points[0].mean(axis=0)) / frames.shape[2:0:-1]
    direction = max(starter.DIRECTIONS, key=lambda name: travel @ starter.DIRECTIONS[name])
    along, across = sorted(np.abs(travel), reverse=True)
    moves_straight = along > LEAST_TRAVEL and across < along / 2
    return Scene(colours.pop() if len(colours) == 1 else None, shape, direction if moves_straight else None)


def _nearest_colour(rgb: np.ndarray) -> str:
    return min(starter.COLOURS, key=lambda name: float(np.linalg.norm(rgb - starter.COLOURS[name])))
