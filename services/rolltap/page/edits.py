"""An edit in words."""

import numpy as np

from rolltap.client import Ablate, Steer


def describe(edit: Steer | Ablate) -> str:
    place = edit.hook if edit.layer is None else f"{edit.hook}, layer {edit.layer},"
    if isinstance(edit, Steer):
        action = f"steer {place} by {edit.scale:g} times a vector of norm {np.linalg.norm(edit.vector):.4g}"
    else:
        action = f"zero {place}" if edit.direction is None else f"remove a direction from {place}"
    positions = f"the {edit.tokens}'s positions" if edit.tokens else "all positions"
    if edit.start or edit.end is not None:
        positions += f" from {edit.start}" + ("" if edit.end is None else f" to {edit.end - 1}")
    return f"{action} at {positions}"
