"""Traceable forms of the steps around torchvision's detectors, whose own code branches on sizes."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F


def vision_stand_ins() -> dict[Any, Callable[..., Any]]:
    """The stand-in for each of torchvision's functions, if the user has imported it."""
    if (transform := sys.modules.get("torchvision.models.detection.transform")) is None:
        return {}
    return {
        sys.modules["torchvision.ops.boxes"].batched_nms: batched_nms,
        transform._resize_image_and_masks: resized,  # noqa: SLF001
        transform.GeneralizedRCNNTransform.batch_images: padded_batch,
    }


def batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    """Suppress any number of boxes in one call, by moving each class's boxes apart."""
    corners = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    offsets = idxs.to(boxes) * (corners.max() - corners.min() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)


def resized(
    image: Any, shortest: int, longest: int, target: Any = None, fixed_size: Any = None
) -> tuple[Any, Any]:
    """Scale an image until its shorter side or its longer side reaches its limit."""
    sides = image.shape[-2:]
    if fixed_size is not None:
        size = [fixed_size[1], fixed_size[0]]
    elif all(isinstance(side, int) for side in sides):
        size = [int(side * min(shortest / min(sides), longest / max(sides))) for side in sides]
    else:
        # Python rounds 800 / side * side down to 799 for some sides. Only float64 does the same.
        height, width, low, high = (
            torch.scalar_tensor(n, dtype=torch.float64) for n in (*sides, shortest, longest)
        )
        scale = torch.minimum(low / height.minimum(width), high / height.maximum(width))
        size = [(side * scale).long().item() for side in (height, width)]
        for side in size:
            torch._check(side > 1)  # noqa: SLF001
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], target


def padded_batch(_transform: Any, images: list[Any], size_divisible: int = 32) -> Any:
    """Stack images, each padded at its end to the same multiple of `size_divisible`."""
    height, width = (
        (max(x.shape[axis] for x in images) + size_divisible - 1) // size_divisible * size_divisible
        for axis in (1, 2)
    )
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])
