"""What firmware needs of a model: a C++ array, a header with its operators, and its arena."""

import re
import subprocess
import sys
from pathlib import Path

from eightfold.backends.litert.model import Model
from eightfold.errors import OutputError
from eightfold.files import PathLike, atomic_write, check_writable

_FIRST_LINE = "// Written by Eightfold. Quantize the model again to change it."
_BYTES_A_LINE = 16
_SPELLINGS = {"BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2"}  # The others are in title case.
# The runtime only prints its figures, from native code, so it runs in a process of its own.
_PRINT_ALLOCATIONS = """import sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=int(sys.argv[1])).print_allocations()"""


def arena_bytes(content: bytes, enough: int) -> int | None:
    """How much of an arena of `enough` bytes tflite-micro uses, if it can be run."""
    command = [sys.executable, "-c", _PRINT_ALLOCATIONS, str(enough)]
    printed = subprocess.run(command, input=content, capture_output=True, check=False)
    found = re.search(rb"Arena allocation total (\d+) bytes", printed.stdout + printed.stderr)
    return int(found[1]) if found else None


def check_array_path(path: PathLike) -> None:
    """Refuse a name for a C++ array, if the array or its header would replace a user's file."""
    source = Path(path)
    header = source.with_suffix(".h")
    if not re.fullmatch(r"[\w.+ -]+", header.name):
        raise OutputError(f"Cannot write {path}: C++ cannot include {header.name!r}. Rename it.")
    for each in (source, header):
        check_writable(each)
        is_users = each.exists() and not each.read_bytes().startswith(_FIRST_LINE.encode())
        if each.is_symlink() or (is_users and each.stat().st_size):
            raise OutputError(
                f"Cannot write {path}: it would replace {each}, which Eightfold did not write. "
                "Choose another name."
            )


def write_array(path: PathLike, content: bytes, model: Model) -> None:
    """Write the file's bytes as C++, and a header of the same name beside it."""
    check_array_path(path)
    source = Path(path)
    header = source.with_suffix(".h")
    name = "g_" + "_".join(re.findall(r"[A-Za-z0-9]+", source.stem) or ["model"])
    with atomic_write(source) as temporary:
        temporary.with_suffix(".h").write_text(_header(name, model), encoding="ascii")
        temporary.write_text(_source(name, header.name, content), encoding="utf-8")


def _source(name: str, header: str, content: bytes) -> str:
    starts = range(0, len(content), _BYTES_A_LINE)
    rows = (content[at : at + _BYTES_A_LINE].hex(" ").replace(" ", ", 0x") for at in starts)
    return "\n".join(
        [
            _FIRST_LINE,
            f'#include "{header}"\n',
            f"alignas(16) const unsigned char {name}_data[] = {{",
            *(f"    0x{row}," for row in rows),
            "};",
            f"const unsigned int {name}_data_size = {len(content)};\n",
        ]
    )


def _header(name: str, model: Model) -> str:
    kinds = sorted({each.kind for each in model.operators})
    methods = [_SPELLINGS.get(kind, kind.title().replace("_", "")) for kind in kinds]
    calls = " &&\n         ".join(f"resolver.Add{method}() == 0" for method in methods)
    return "\n".join(
        [
            _FIRST_LINE,
            "#pragma once\n",
            *_described_ends(model),
            f"extern const unsigned char {name}_data[];",
            f"extern const unsigned int {name}_data_size;\n",
            f"// Pass a tflite::MicroMutableOpResolver<{name}_operator_count>. False on failure.",
            f"constexpr unsigned int {name}_operator_count = {len(kinds)};",
            "template <typename Resolver>",
            f"bool {name}_register_operators(Resolver& resolver) {{",
            f"  return {calls};",
            "}\n",
        ]
    )


def _described_ends(model: Model) -> list[str]:
    """A comment for each input and output. Names are escaped, so none can end its line."""
    lines = []
    for side, tensors in (("Input", model.inputs), ("Output", model.outputs)):
        for at, (name, tensor) in enumerate(tensors.items()):
            line = f"// {side} {at}, {name!a}: {tensor.dtype.name} {list(tensor.shape)}"
            if codes := tensor.quantization:
                line += f", scale {codes.scale[0]:.9g}, zero point {codes.zero_point[0]}"
            lines.append(f"{line}.")
    return lines
