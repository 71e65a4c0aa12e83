"""Qualcomm's NPU on its simulator, and streaming models in tflite-micro."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx_ir as ir
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers import qnn
from PIL import Image
from scipy.signal import resample_poly

import eightfold as ef
from benchmarks import models, samples
from benchmarks.measuring import sqnr, sqnr_with_margin
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from benchmarks.tasks.base import runner
from benchmarks.tasks.speech import RATE, piper_feeds
from eightfold.backends.qnn import QNN
from eightfold.job import Subject

CALIBRATION, TEST = 32, 100  # The simulator takes a second for each photo.
PIPER_RATE = 22050
BLOCK, SHIFT = 512, 128  # DTLN's.
MEL_WINDOW, MEL_STRIDE, EMBEDDINGS = 76, 8, 16  # openWakeWord's.
FACE = "mediapipe==0.10.14", "mediapipe/modules/face_landmark/face_landmark.tflite"

Step = Callable[[np.ndarray], np.ndarray]


def ort_recipe(model: onnx.ModelProto, feeds: list[dict], bits: int, weights: str) -> ir.Model:
    """ONNX Runtime's own recipe for QNN, with a scale for each channel of the weights."""
    del model.metadata_props[:]  # Its preprocessing raises on a model that has any.
    for tensor in model.graph.initializer:
        # No range holds a mask's huge fill, so a skilled user replaces it first.
        if (
            tensor.data_type == tensor.FLOAT
            and (array := numpy_helper.to_array(tensor)).min(initial=0) < -1000
        ):
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(array.clip(-100)), tensor.name))
    for value in model.graph.input:
        sizes = zip(value.type.tensor_type.shape.dim, feeds[0][value.name].shape, strict=True)
        for axis, size in sizes:
            axis.dim_value = size
    kinds = {"weight_type": quantization.QuantType[weights], "per_channel": True}
    kinds["activation_type"] = quantization.QuantType[f"QUInt{bits}"]
    with TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        qnn.qnn_preprocess_model(path, path)
        quantization.quantize(
            path, path, qnn.get_qnn_qdq_config(path, samples.ort_reader(feeds), **kinds)
        )
        return ir.from_proto(onnx.load(path))


def faces(data: Path, split: str, name: str) -> list[dict]:
    paths = sorted(x for x in (data / "photos" / split).rglob("*") if x.is_file())[::3]
    paths = paths[: CALIBRATION if split == "calibration" else TEST]
    images = (Image.open(path).convert("RGB").resize((192, 192)) for path in paths)
    return [{name: np.asarray(image, np.float32)[None] / 255} for image in images]


def single_samples(batches: list[dict], count: int) -> list[dict]:
    rows = (zip(*batch.values(), strict=True) for batch in batches)
    singles = [
        {k: x[None] for k, x in zip(batches[0], row, strict=True)} for each in rows for row in each
    ]
    return singles[:: max(len(singles) // count, 1)][:count]  # Photos are in order of class.


def on_simulator(title: str, path: Path, bits: int, calibration: list, test: list) -> Row:
    source = Subject.open(path)
    config = ef.QuantConfig(activation=ef.quanters.Auto(bits=bits), target="qnn")
    # At 16 bits the NPU takes the recipe's LayerNormalization only with unsigned weights.
    model, weights = ir.to_proto(source.graph.model.clone()), "QInt8" if bits == 8 else "QUInt8"
    files = {
        "Eightfold": ef.quantize(path, calibration, config=config).artifact,
        "Peer": QNN.read(ort_recipe(model, calibration, bits, weights)),
    }

    def outputs(run) -> list[np.ndarray]:
        """The first output of each sample, without the rows of padding."""
        return [run(x)[0][x.get("attention_mask", np.ones(1)) > 0] for x in test]

    exact, row = outputs(source.run()), {"Model": title, "Bits": str(bits)}
    for name, file in files.items():
        row[f"{name}, SQNR"] = sqnr_with_margin(exact, outputs(file.session()))
        row[f"{name}, on the CPU"] = str(len(file.on_cpu()))
        row[f"{name}, size"] = f"{file.size() / path.stat().st_size:.2f}"
    return row


def npu(data: Path) -> Iterator[Row]:
    warnings.simplefilter("ignore", ef.EightfoldWarning)
    for name, bits in (("resnet18", 8), ("lite0", 8), ("minilm-16", 16)):
        task = TASKS[name]
        splits = (task.calibration(data), CALIBRATION), (task.test(data), TEST)
        yield on_simulator(task.title, task.path(data), bits, *(single_samples(*x) for x in splits))
    path = models.from_wheel(*FACE)
    name = Subject.open(path).graph.graph.inputs[0].name
    splits = (faces(data, split, name) for split in ("calibration", "test"))
    yield on_simulator("MediaPipe's face landmarks", path, 8, *splits)


class FloatStage:
    """One of DTLN's files in LiteRT, which records its `calls`."""

    def __init__(self, path: Path) -> None:
        self.interpreter, self.calls = Interpreter(str(path)), []
        self.interpreter.allocate_tensors()
        self.state = np.zeros(self.interpreter.get_input_details()[1]["shape"], np.float32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        interpreter, inputs = self.interpreter, self.interpreter.get_input_details()
        self.calls.append({inputs[0]["name"]: x, inputs[1]["name"]: self.state})
        for each in inputs:
            interpreter.set_tensor(each["index"], self.calls[-1][each["name"]])
        interpreter.invoke()
        y, self.state = (
            interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()
        )
        return y


class MicroStage:
    """A file in tflite-micro, as firmware runs it: any state's codes go straight back in."""

    def __init__(self, result: ef.QuantizedModel) -> None:
        from tflite_micro.python.tflite_micro import runtime

        self.interpreter = runtime.Interpreter.from_bytes(result.artifact.bare, arena_size=1 << 20)
        self.input, *states = result.artifact.lite.inputs.values()
        self.output = next(iter(result.artifact.lite.outputs.values()))
        self.states = [np.full(x.shape, x.quantization.zero_point[0], x.dtype) for x in states]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        coding, limits = self.input.quantization, np.iinfo(self.input.dtype)
        codes = (np.rint(x / coding.scale) + coding.zero_point).clip(limits.min, limits.max)
        for at, each in enumerate([codes.astype(self.input.dtype), *self.states]):
            self.interpreter.set_input(each, at)
        self.interpreter.invoke()
        y, *self.states = (
            self.interpreter.get_output(at).copy() for at in range(1 + len(self.states))
        )
        return self.output.quantization.dequantize(y)


def noisy_speech(texts: list[str], seed: int, pause: float = 0.25) -> np.ndarray:
    """The texts in Piper's voice, since the wake word's model does not answer to espeak's."""
    random, voice = np.random.default_rng(seed), runner(models.piper())
    said = {text: voice(piper_feeds(text, 0))[0].ravel() for text in dict.fromkeys(texts)}
    parts = [
        np.pad(resample_poly(said[text], RATE, PIPER_RATE), int(pause * RATE)) for text in texts
    ]
    parts = [part * random.uniform(0.3, 1) for part in parts]
    sound = np.concatenate(parts)
    return (sound + random.normal(0, 0.02, len(sound))).astype(np.float32)


def denoised(sound: np.ndarray, first: Step, second: Step) -> tuple[list, list, np.ndarray]:
    """The masks of DTLN's first stage, the blocks of its second, and the clean sound."""
    masks, blocks, clean = [], [], np.zeros_like(sound)
    for start in range(0, len(sound) - BLOCK, SHIFT):
        spectrum = np.fft.rfft(sound[start : start + BLOCK])
        masks.append(first(abs(spectrum).astype(np.float32)[None, None]))
        masked = np.fft.irfft(spectrum * masks[-1].ravel()).astype(np.float32)
        blocks.append(second(masked[None, None]))
        clean[start : start + BLOCK] += blocks[-1].ravel()
    return masks, blocks, clean


def firmware_row(title: str, figure: str, results: list[ef.QuantizedModel]) -> Row:
    memory = [each.artifact.firmware() for each in results]
    sizes = {
        f"{x.capitalize()}, kB": f"{sum(each[x] for each in memory) / 1000:.0f}" for x in memory[0]
    }
    return {"Model": title, "Against float": figure, **sizes}


def noise_suppression(data: Path) -> Iterator[Row]:
    paths = [data / "models" / "dtln" / f"model_{number}.tflite" for number in (1, 2)]
    seen, unseen = (
        noisy_speech(samples.sentences(data, split, 8), seed)[: 10 * RATE]
        for seed, split in enumerate(("calibration", "test"))
    )
    denoised(seen, *(stages := [FloatStage(path) for path in paths]))
    pairs = zip(paths, stages, strict=True)
    results = [ef.quantize(path, stage.calls, target="litert-micro") for path, stage in pairs]
    exact = denoised(unseen, *map(FloatStage, paths))
    ours = denoised(unseen, *map(MicroStage, results))
    parts = {
        "first stage's masks": results[:1],
        "second stage's blocks": results[1:],
        "clean sound": results,
    }
    for (title, files), theirs, own in zip(parts.items(), exact, ours, strict=True):
        yield firmware_row(
            f"DTLN, {title}", f"{sqnr([np.array(theirs)], [np.array(own)]):.1f} dB", files
        )


def wake_word(data: Path) -> Row:
    mel, embedding, alexa = (
        models.from_wheel("openwakeword==0.4.0", f"openwakeword/resources/models/{name}.onnx")
        for name in ("melspectrogram", "embedding_model", "alexa_v0.1")
    )

    def features(split: str, seed: int) -> np.ndarray:
        """The windows of a clip in which every other utterance is the wake word."""
        texts = [x for text in samples.sentences(data, split, 16) for x in (text, "Alexa")]
        sound = noisy_speech(texts, seed, pause=0.7) * 32767
        frames = runner(mel)({"input": sound[None]})[0].squeeze() / 10 + 2
        views = np.lib.stride_tricks.sliding_window_view
        patches = views(frames, MEL_WINDOW, 0)[::MEL_STRIDE].swapaxes(1, 2)[..., None]
        vectors = runner(embedding)({"input_1": np.ascontiguousarray(patches)})[0].squeeze()
        return np.ascontiguousarray(views(vectors, EMBEDDINGS, 0).swapaxes(1, 2))

    result = ef.quantize(alexa, features("calibration", 0), target="litert-micro")
    test, own, name = (
        features("test", 1)[:, None],
        runner(alexa),
        next(iter(result.artifact.lite.inputs)),
    )
    exact = np.ravel([own({name: x})[0] for x in test]) > 0.5
    ours = np.ravel([*map(MicroStage(result), test)]) > 0.5
    figure = f"{(ours != exact).sum()} of {len(exact):,} decisions change; {exact.sum()} are yes"
    return firmware_row('openWakeWord\'s "alexa"', figure, [result])


def streaming(data: Path) -> Iterator[Row]:
    warnings.simplefilter("ignore", ef.EightfoldWarning)
    yield from noise_suppression(data)
    yield wake_word(data)
