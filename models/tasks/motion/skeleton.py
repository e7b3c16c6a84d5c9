"""The 22 joints of SMPL and HumanML3D: their bones, and the graphs that link them."""

import torch
from torch import Tensor

PARENTS = (0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19)
"""The root stands as its own parent."""

_HOPS = 3


def with_bones(joints: Tensor) -> Tensor:
    """[..., 22, 3] to [..., 22, 6]. A bone is the parent minus the child."""
    return torch.cat([joints, joints[..., list(PARENTS), :] - joints], dim=-1)


def skeleton_graphs() -> Tensor:
    """[7, from, to]: self-links, then for each hop count those that lead no deeper, and those that do."""
    hops = torch.zeros(len(PARENTS), len(PARENTS))
    for joint, parent in enumerate(PARENTS):  # Parents come first, and the only way to a joint is by its own.
        hops[joint, :joint] = hops[:joint, joint] = hops[parent, :joint] + 1
    weights = (hops <= _HOPS) / (hops <= _HOPS).sum(0)
    inward = hops[0][:, None] >= hops[0]
    kinds = [(hops == hop) & side for hop in range(1, _HOPS + 1) for side in (inward, ~inward)]
    return torch.stack([hops == 0, *kinds]) * weights
