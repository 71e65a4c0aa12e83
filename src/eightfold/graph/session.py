"""Runs in-memory graphs in ONNX Runtime, which evaluates the float model for every backend."""

import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.files import scratch_folder
from eightfold.graph.control_flow import nested
from eightfold.graph.editing import name_of, values_by_name
from eightfold.graph.external_data import check_unchanged
from eightfold.graph.storage import origin_of, to_proto, weight_bytes

# Above this size, weights go through a memory-mapped file, which saves two copies of them.
_LARGEST_IN_MEMORY = 128 << 20
_LARGEST_TO_PACK = 256 << 20
_FATAL_ONLY = 4
PROFILED_RUNS = 3  # The first run is slower, since it also allocates memory.
# ONNX Runtime writes unescaped node names into its profile, so that is not valid JSON.
_KERNEL_EVENT = re.compile(r'"dur" *: *(\d+).*_kernel_time".*"op_name" *: *"(\w+)"')
_CONTROL_FLOW = ("If", "Loop", "Scan")  # Skipped in profiles: their inner nodes are counted.

# ORT_DISABLE_TELEMETRY has no effect on Windows, or if the runtime was imported before it was set.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()

UNFUSED = {"session.disable_quant_qdq": "1"}
"""The settings that run Q and DQ as they are written, with float kernels between them."""


Run = Callable[[Mapping[str, Array]], list[Array]]
"""A function that runs a loaded model: it takes feeds by name and returns the outputs."""


class Session:
    """An ONNX Runtime session on the CPU.

    Args:
        outputs: The tensors that `run` returns, inner ones too; the model's outputs by default.
        threads: How many threads an operator may use; all the cores by default.
        settings: Session configuration entries.
        lean: Whether to leave a large model's matrices unpacked, which saves a copy of them.
        file: The file that the model was read from, for the runtime to read by itself.
        save_optimized: Where to write the graph as the runtime has fused it.
        profile: Where to record each node's time, for `end_profile`.
        profile_fused: Whether to profile the optimised graph, and not the nodes as they are given.
    """

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[str] | None = None,
        *,
        threads: int = 0,
        settings: Mapping[str, str] | None = None,
        lean: bool = False,
        file: Path | None = None,
        save_optimized: Path | None = None,
        profile: Path | None = None,
        profile_fused: bool = False,
    ) -> None:
        check_unchanged(model)
        self._origin = origin_of(model)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        # Spinning threads would take the cores from NumPy between runs.
        entries = {"session.intra_op.allow_spinning": "0", **(settings or {})}
        if lean and weight_bytes(model) > _LARGEST_TO_PACK:
            entries["session.disable_prepacking"] = "1"
        if save_optimized:
            # Stop at EXTENDED: the last level only changes layouts, and renames nodes.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(save_optimized)
            entries["session.optimized_model_external_initializers_file_name"] = "optimized.data"
        if profile and not profile_fused:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        self.outputs = [name_of(v) for v in model.graph.outputs] if outputs is None else [*outputs]
        source: bytes | str | Path | None = file
        if source is None:
            with _with_extra_outputs(model, self.outputs) as exposed:
                if folder := _external_data_folder(exposed):
                    entries["session.model_external_initializers_file_folder_path"] = folder
                    source = ir.to_proto(exposed).SerializeToString()
                else:
                    source = serialized(exposed, self)
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        with runtime_errors(f"ONNX Runtime cannot load the model{self._origin}"):
            self._session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        with runtime_errors(f"ONNX Runtime cannot run the model{self._origin} on this data"):
            return list(self._session.run(self.outputs, feeds))

    def end_profile(self) -> str:
        return Path(self._session.end_profiling()).read_text("utf-8", "replace")


def operator_times(model: ir.Model, feeds: Mapping[str, Array]) -> Counter[str]:
    """The microseconds of each operator in the optimised graph, on one thread, in its best run."""
    with scratch_folder() as folder:
        session = Session(model, threads=1, profile=Path(folder, "profile"), profile_fused=True)
        for _ in range(PROFILED_RUNS):
            session(feeds)
        runs = session.end_profile().split('"model_run"')[:PROFILED_RUNS]
    totals = [Counter[str]() for _ in runs]
    for total, run in zip(totals, runs, strict=True):
        for duration, operator in _KERNEL_EVENT.findall(run):
            total[operator] += int(duration)
    operators = (name for name in totals[0] if name not in _CONTROL_FLOW)
    return Counter({name: min(total[name] for total in totals) for name in operators})


def serialized(model: ir.Model, owner: object) -> bytes | str:
    """The model's bytes; or, for a large one, the path of a file that lasts as long as `owner`."""
    if weight_bytes(model) <= _LARGEST_IN_MEMORY:
        return to_proto(model).SerializeToString()
    check_unchanged(model)
    path = Path(tempfile.mkdtemp(prefix="eightfold-"), "model.onnx")
    weakref.finalize(owner, shutil.rmtree, path.parent, ignore_errors=True)
    with runtime_errors(f"The temporary folder {path.parent.parent} cannot hold the model"):
        ir.save(model, path, external_data="model.data", size_threshold_bytes=1024, alignment=4096)
    return str(path)


def _external_data_folder(model: ir.Model) -> str | None:
    """The folder of a large model's external data, if the runtime can read it in place."""
    tensors = [x.const_value for graph in model.graphs() for x in graph.initializers.values()]
    external = [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
    folders, sizes = {str(t.base_dir) for t in external}, [t.nbytes for t in external]
    in_memory = weight_bytes(model) - sum(sizes)
    # Shape inference cannot read the small tensors that it needs from a file.
    if len(folders) == 1 and in_memory <= _LARGEST_IN_MEMORY < sum(sizes) and min(sizes) > 128:
        return folders.pop()
    return None


@contextmanager
def _with_extra_outputs(model: ir.Model, names: Sequence[str]) -> Iterator[ir.Model]:
    outputs, values = model.graph.outputs, values_by_name(model.graph)
    hidden = [values[name] for name in dict.fromkeys(names) if not values[name].is_graph_output()]
    outputs.extend(hidden)
    try:
        yield nested(model)
    finally:
        for _ in hidden:
            outputs.pop()


@contextmanager
def runtime_errors(what: str) -> Iterator[None]:
    """Turn a runtime's errors, except MemoryError, into a ModelError that starts with `what`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as cause:  # The runtime's errors share no narrower base.
        is_custom = "is not a registered function/op" in str(cause)
        hint = " Export the model with standard operators only." if is_custom else ""
        raise ModelError(f"{what}: {cause}{hint}") from cause
