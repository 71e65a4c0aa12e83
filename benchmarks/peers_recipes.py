"""Each tool, configured as well as we know how. A recipe reads one file and writes another."""

import importlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx
import samples
from peers_cases import CASES


def with_per_channel_opset(source: Path) -> onnx.ModelProto:
    model = onnx.load(source)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if opset >= 13 else onnx.version_converter.convert_version(model, 13)


@contextmanager
def pre_processed(source: Path) -> Iterator[Path]:
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quant_pre_process(source, prepared, skip_symbolic_shape=True)
        yield prepared


def ort_best(source: Path, batches: list[dict], output: Path, is_transformer: bool) -> None:
    """Pre-processing, then Q/DQ with per-channel int8 weights, uint8 activations and MinMax."""
    from onnxruntime import quantization as q

    with pre_processed(source) as prepared:
        q.quantize_static(
            prepared,
            output,
            samples.ort_reader(batches),
            quant_format=q.QuantFormat.QDQ,
            per_channel=True,
            activation_type=q.QuantType.QUInt8,
            weight_type=q.QuantType.QInt8,
        )


def ort_dynamic(source: Path, batches: list[dict], output: Path, is_transformer: bool) -> None:
    """Per-channel weights. Convolutions stay float, since ConvInteger is slower than they are."""
    from onnxruntime import quantization as q

    with pre_processed(source) as prepared:
        operators = ["MatMul", "Gemm", "Gather"]
        q.quantize_dynamic(prepared, output, op_types_to_quantize=operators, per_channel=True)


def nncf(source: Path, batches: list[dict], output: Path, is_transformer: bool) -> None:
    import nncf

    quantized = nncf.quantize(
        with_per_channel_opset(source),
        nncf.Dataset(batches),
        subset_size=len(batches),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    onnx.save(quantized, output)


def eightfold(source, batches, output, is_transformer, effort: str, bits: int = 8) -> None:
    import eightfold as ef

    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=bits), effort=effort)
    ef.quantize(source, batches, config=config).save(output)


RECIPES = {
    "ORT best": ort_best,
    "ORT dynamic": ort_dynamic,
    "NNCF": nncf,
    "Eightfold fast": partial(eightfold, effort="fast"),
    "Eightfold": partial(eightfold, effort="default"),
    "Eightfold high": partial(eightfold, effort="high"),
    "Eightfold high 4-bit": partial(eightfold, effort="high", bits=4),
}


def recipes_for(model: str) -> list[str]:
    """The first is the one to beat: dynamic for transformers, which ORT's static recipe ruins."""
    case = CASES[model]
    peers = ["ORT dynamic" if case.is_transformer else "ORT best", "NNCF"]
    return peers + [f"Eightfold {effort}".strip() for effort in case.efforts]


def import_tools(recipe: str) -> None:
    """So that no recipe's time includes an import."""
    modules = {
        "ORT": "onnxruntime.quantization",
        "NNCF": "nncf.onnx.quantization.quantize_model",
        "Eightfold": "eightfold.pipeline",
    }
    importlib.import_module(modules[recipe.split()[0]])
