"""Writes docs/supported.md from the lowering, operator and target tables."""

import os
import textwrap
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

PAGE = Path(__file__).resolve().parents[1] / "docs" / "supported.md"

HEAD = """\
# Supported layers and operators

`python scripts/list_supported.py` writes this page from the tables in the source.

## Keras

A layer exports if its `call` uses only the operations below, whether it is built in or your own.
That covers the convolution, dense, embedding, attention, normalization, pooling, reshaping,
merging, rescaling and activation layers, `MelSpectrogram` and `Lambda`. For any other, see
[`register_lowering`](keras.md#what-cannot-export). Not exported: text and hashing
layers, ConvLSTM, custom recurrent cells, and control flow such as `ops.cond`.
"""

# What the tables cannot say, since it depends on a node's settings.
QUALIFIED = {
    "ConvTranspose": "Has weights. With groups it runs in float on every target",
    "ReduceMean": "Has its own scale over an image's height and width, and otherwise stays float",
}
NOTES = """
`Gather` from a constant matrix is an embedding: its rows are stored as integers.

A `ReduceMean` over axes 2 and 3 of four becomes a `GlobalAveragePool`, which every target runs in
integers. Its row above is for axes 1 and 2, as in a channels-last image.

OpenVINO gets integer weights for every `ConvTranspose`, and chooses the kernel by the layer's shape
and the CPU. Where that is a float one, `quantize` warns, and the plan calls the layer partial."""


def names(items) -> str:
    return ", ".join(f"`{name}`" for name in sorted(items))


def page() -> str:
    from keras.layers import TimeDistributed

    from eightfold.backends import BACKENDS
    from eightfold.backends.litert.lifting import OPERATORS as LIFTED
    from eightfold.backends.litert.lowering.builder import LOWERINGS
    from eightfold.frontends.keras import lowering
    from eightfold.frontends.keras.qat.quantizers.weights import default_layer_mapping
    from eightfold.frontends.keras.registry import LAYERS, OPERATIONS
    from eightfold.frontends.paddle.lowering import LOWERINGS as PADDLE
    from eightfold.placement.operators import OPERATORS

    own = {
        cls: entry
        for cls, entry in LAYERS.items()
        if entry.__module__.startswith(lowering.__name__)
    }
    whole = {cls for cls, entry in own.items() if entry is not lowering.categories.hashing}
    whole.add(TimeDistributed)  # `calls.py` opens it.
    vanishing = {cls for cls, entry in own.items() if entry is lowering.layers.skip_augmentation}
    paragraphs = {
        "Weights that are quantized": {cls.__name__ for cls in default_layer_mapping()},
        "Layers exported as a whole": {cls.__name__ for cls in whole - vanishing},
        "Layers that vanish on export": {cls.__name__ for cls in vanishing},
        "Operations": {name for name in OPERATIONS if not name.startswith("_")},
    }
    lines = [HEAD]
    for title, items in paragraphs.items():
        lines.append(textwrap.fill(f"**{title}:** {names(items)}.", 100) + "\n")
    lines += [
        "## ONNX\n",
        "Opset 11 and later. An operator that is not listed stays float, and the plan says so. One",
        "without weights runs in integers only between integer layers.\n",
        "| Operators | Behaviour | Integer kernels on |",
        "|---|---|---|",
    ]
    rows: dict[tuple[str, str], list[str]] = {}
    for name, operator in OPERATORS.items():
        targets = names(key for key, backend in BACKENDS.items() if name in backend.target.kernels)
        behaviour = QUALIFIED.get(name, operator.role.value.capitalize())
        rows.setdefault((behaviour, targets), []).append(name)
    lines += [f"| {names(found)} | {role} | {targets} |" for (role, targets), found in rows.items()]
    lines.append(NOTES)
    lines.append("\n## Paddle\n")
    lines.append(textwrap.fill(f"**Operators:** {names(PADDLE)}.", 100))
    lines.append("\n## LiteRT\n")
    for title, items in {
        "ONNX operators that are written": LOWERINGS,
        "LiteRT's operators that are read": LIFTED,
    }.items():
        lines.append(textwrap.fill(f"**{title}:** {names(items)}.", 100) + "\n")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
