"""The data of a detector that takes a list of images, as torchvision's do.

Each image has its own size and its own number of detections, so the file takes one in each call.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from eightfold.data import Source, is_structure, to_numpy
from eightfold.data.spec import Inputs
from eightfold.errors import DataError

IMAGES = "images"
"""The name of a detector's parameter, and of its file's input."""


class OneImage(dict[str, Any]):
    """The feeds of one call of a detector's file: a batch of one image."""


def images_in(item: Any, is_list_wanted: bool) -> list[Any]:
    """The images of a data item, without their targets.

    Unless `forward` is known to want a list, only a list of images counts, and no tensor.
    """
    if isinstance(item, Mapping):
        return images_in(item.get(IMAGES), is_list_wanted)
    if not is_structure(item):
        rank = len(getattr(item, "shape", ())) if is_list_wanted else 0
        return {3: [item], 4: item}.get(rank, [])  # type: ignore[no-any-return]
    shapes = [tuple(getattr(part, "shape", ())) for part in item]
    if all(len(shape) == 3 and shape[0] in (1, 3, 4) for shape in shapes):
        return list(item)
    is_list_of_batches = all(len(shape) == 4 for shape in shapes)
    return [] if is_list_of_batches else images_in(item[0], is_list_wanted)


def one_by_one(source: Source) -> Source:
    def read(inputs: Inputs) -> Iterator[OneImage]:
        for number, item in enumerate(source.read(inputs)):
            if not len(images := images_in(item, is_list_wanted=True)):
                raise DataError(
                    f"Item {number} of the data holds no images. Give each as a list of images of "
                    "shape (channels, height, width), or as that list and its targets."
                )
            yield from (OneImage({IMAGES: to_numpy(image)[None]}) for image in images)

    return Source(read)
