"""The `onnx` package's operator cases, each between two layers with weights, on any target."""

import importlib
import pkgutil
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as generators

import eightfold as ef
from eightfold.backends.qnn import QNN
from tests.support import normal
from tests.support.litert import interpreter

NEAR, REFUSED, CANNOT_RUN, WRONG, CRASH = "near float", "refused", "cannot run", "wrong", "crash"

_DRAWS = 8
# The noise at the operator's input, as a share of its peak: two symmetric roundings of half a step.
_NOISE = 1 / 127
_ROUNDING = 0.04  # Of an output's size: 28 dB, for the roundings of weights and of the result.
_MARGIN = 2
_WIDEST = 256
_OLDER_OPSET = 23


@dataclass(frozen=True)
class Case:
    """`allowed` is how far each output may be from the `expected` one, as a root mean square."""

    name: str
    model: onnx.ModelProto
    x: np.ndarray
    expected: list[np.ndarray]
    allowed: list[float]


def modules():
    """The generators' modules, of about one operator each."""
    return [x.name for x in pkgutil.iter_modules(generators.__path__) if not x.ispkg]


def collect(names=None):
    """The cases of some modules, or of all, and the names of those that do not run in float.

    Importing a module is what generates its cases, and `collect_testcases` imports them all.
    """
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        some = [case for name in names or () for case in _generated_by(name)]
        found = some if names else generators.collect_testcases()
    cases, broken = [], []
    # An expanded case repeats another in simpler operators, which have cases of their own.
    for each in (x for x in found if _has_float_ends(x) and "_expanded" not in x.name):
        model, x = _between_layers(each)
        # Where ONNX Runtime lacks an operator's newest version, the case may fit an older one.
        for newest in (np.inf, _OLDER_OPSET):
            for opset in model.opset_import:
                opset.version = min(opset.version, newest)
            with suppress(Exception):  # The runtime's errors share no narrower base.
                cases.append(case_of(each.name, model, x))
                break
        else:
            broken.append(each.name)
    return cases, broken


@cache
def _generated_by(module):
    start = len(generators._NodeTestCases)
    importlib.import_module(f"{generators.__name__}.{module}")
    return generators._NodeTestCases[start:]


def _has_float_ends(case):
    """Its first input and output are float, and hold numbers that a range can cover."""
    ends = [side[0] if len(side) else None for side in case.data_sets[0]]
    are_floats = all(isinstance(x, np.ndarray | np.generic) and x.dtype == "f" for x in ends)
    return are_floats and all(x.size and np.isfinite(x).all() for x in ends)


def _between_layers(case):
    """The other inputs become constants, and the other outputs stay."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, (inputs, outputs) = model.graph, case.data_sets[0]
    if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 17))
    model.ir_version = max(model.ir_version, 4)  # Before it, each constant is an input too.

    def constant(name, array):
        if not isinstance(array, TensorProto):
            array = numpy_helper.from_array(np.asarray(array))
        graph.initializer.append(array)
        graph.initializer[-1].name = name
        return name

    def add(op_type, source, array, result):
        inputs = [source, constant(f"{result}.{op_type}", array)]
        graph.node.append(helper.make_node(op_type, inputs, [result], f"{result}/{op_type}"))

    def layer(source, matrix, result, rank):
        if rank in (3, 4):
            add("Conv", source, matrix.T.reshape(*matrix.T.shape, *[1] * (rank - 2)), result)
        else:
            add("MatMul", source, matrix, result)

    for value, array in zip(graph.input[1:], inputs[1:], strict=False):
        constant(value.name, array)
    first, last, inner = graph.input[0].name, graph.output[0].name, list(graph.node)
    del graph.node[:]

    # The first layer only moves and scales channels, so the operator gets the case's own numbers,
    # and rounding cannot change their signs.
    given = _as_layer_takes(inputs[0])
    axis = 1 if given.ndim in (3, 4) else -1
    width = given.shape[axis]
    matrix = np.roll(np.diag(np.linspace(1, 1.25, width, dtype="f")), 1, axis=1)
    x = np.moveaxis(np.moveaxis(given, axis, -1) @ np.linalg.inv(matrix), -1, axis)
    is_flat = given.shape != np.shape(inputs[0])
    layer("case.x", matrix, "case.row" if is_flat else first, given.ndim)
    if is_flat:
        add("Reshape", "case.row", np.array(np.shape(inputs[0]), np.int64), first)
    graph.node.extend(inner)
    shape = list(_as_layer_takes(outputs[0]).shape)
    if tuple(shape) != np.shape(outputs[0]):
        add("Reshape", last, np.array(shape, np.int64), last := "case.flat")
    axis = 1 if len(shape) in (3, 4) else -1
    layer(last, normal(shape[axis], 4), "case.y", len(shape))
    shape[axis] = 4
    del graph.input[1:]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("case.x", TensorProto.FLOAT, x.shape))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("case.y", TensorProto.FLOAT, shape))
    return model, np.ascontiguousarray(x, "f")


def _as_layer_takes(array):
    """With a batch axis, and with no more channels than are worth having weights for."""
    array = np.atleast_2d(array)
    return array.reshape(-1, 1) if array.ndim == 2 and array.shape[1] > _WIDEST else array


def case_of(name, model, x):
    """An output may move as far as noise of a rounding's size moves it in float, as at a step."""
    loaded, random = _loaded(model.SerializeToString(), fuse=False), np.random.default_rng(0)
    expected, moved = loaded.run(None, {"case.x": x}), []
    for _ in range(_DRAWS):
        noise = random.choice(np.float32([-1, 1]), x.shape) * _NOISE * np.abs(x).max()
        noisy = np.sign(x) * np.clip(np.abs(x) + noise, np.abs(x) / 8, np.abs(x).max())
        found = loaded.run(None, {"case.x": noisy})
        moved.append([_distance(*pair) for pair in zip(expected, found, strict=True)])
    worst = np.nan_to_num(moved, nan=0, posinf=0).max(axis=0)
    sizes = [_distance(y, np.zeros_like(y)) for y in expected]
    return Case(
        name, model, x, expected, list(_MARGIN * worst + _ROUNDING * np.array(sizes) + 1e-6)
    )


def _distance(expected, actual):
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    if expected.shape != actual.shape:
        return np.inf
    with np.errstate(all="ignore"):
        is_same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        return np.sqrt(
            np.square(np.where(is_same, 0, expected - actual)).sum() / (expected.size or 1)
        )


def outcome(case, target):
    """What came of quantizing the case and running its file, and the details."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "case.tflite" if target.startswith("litert") else "case.onnx")
        try:
            ef.quantize(case.model, ef.Feeds([{"case.x": case.x}]), target=target).save(path)
        except ef.EightfoldError as error:
            # These blame Eightfold's own work, and name nothing that the user could change.
            is_ours = "please report this" in str(error) or "though the float model runs" in str(
                error
            )
            return CANNOT_RUN if is_ours else REFUSED, str(error)
        except Exception as error:
            return CRASH, repr(error)
        try:
            found = _RUNTIMES[target.partition("-")[0]](path, case, target)
        except Exception as error:
            return CANNOT_RUN, str(error)
    return judged(case, found)


def judged(case, found):
    if len(found) != len(case.expected):
        return WRONG, f"It has {len(found)} outputs."
    for index, (expected, actual) in enumerate(zip(case.expected, found, strict=True)):
        if not (distance := _distance(expected, actual)) <= case.allowed[index]:
            return WRONG, f"Output {index} is {distance:.3g} away, not {case.allowed[index]:.3g}."
    return NEAR, ""


def _loaded(content, fuse):
    """Without `fuse`, the file runs operator by operator, as the standard defines it."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(content, options)


def _in_onnxruntime(path, case, target):
    return _loaded(path.read_bytes(), fuse=target != "tensorrt").run(None, {"case.x": case.x})


@cache
def _openvino():
    import openvino

    return openvino.Core()


def _in_openvino(path, case, target):
    compiled = _openvino().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled([case.x] * len(compiled.inputs)).values())


def _in_litert(path, case, target):
    runner = interpreter(path, xnnpack=target == "litert").get_signature_runner()
    x, ends = case.x, runner.get_output_details()
    scale, zero_point = runner.get_input_details()["case.x"]["quantization"]
    if scale:
        limits = np.iinfo(runner.get_input_details()["case.x"]["dtype"])
        x = np.clip(np.round(x / scale) + zero_point, limits.min, limits.max).astype(limits.dtype)
    found = runner(**{"case.x": x})
    for name, end in ends.items():
        scale, zero_point = end["quantization"]
        found[name] = (found[name].astype("f") - zero_point) * scale if scale else found[name]
    return [found[value.name] for value in case.model.graph.output]


def _in_qnn(path, case, target):
    return QNN.read(ir.load(path)).session()({"case.x": case.x})


_RUNTIMES = {
    "qnn": _in_qnn,
    "litert": _in_litert,
    "onnxruntime": _in_onnxruntime,
    "openvino": _in_openvino,
    "tensorrt": _in_onnxruntime,
}
