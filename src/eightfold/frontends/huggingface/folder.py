"""The folder that a quantized Hugging Face model ships as, in the layout that its clients read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eightfold.backends.base import Artifact
from eightfold.errors import OutputError
from eightfold.evaluate.generation import PAST, PRESENT
from eightfold.files import PathLike, atomic_folder, check_folder, read_head

MODEL, ENCODER, DECODER = PARTS = ("model", "encoder_model", "decoder_model_merged")
"""The names that Optimum and Transformers.js give to a model's graphs."""
FOLDER = "folder"
"""A key of `model.meta`: the `Folder` that the graph belongs in."""
GENAI_CONFIG = "genai_config.json"
_FILE_SUFFIXES = (".onnx", ".tflite", ".cc", ".cpp")


def file_name(part: str) -> str:
    return f"onnx/{part}_quantized.onnx"


def quantized_files(folder: Path) -> dict[str, Path]:
    """The graphs of a quantized folder by their names, with the decoder last."""
    return {x: folder / file_name(x) for x in PARTS if (folder / file_name(x)).is_file()}


def names_a_file(path: PathLike) -> bool:
    """Whether `path` is for one graph alone. A name such as `qwen-0.5b` is a folder's."""
    return Path(path).suffix.lower() in _FILE_SUFFIXES


@dataclass(frozen=True)
class Folder:
    """The names of a model's graphs, and the files that go beside them, by their paths."""

    parts: tuple[str, ...]
    side_files: Mapping[str, bytes]

    def check(self, path: PathLike) -> None:
        """Refuse a place that cannot be written, or where other files would be lost."""
        if names_a_file(path) and len(self.parts) > 1:
            raise OutputError(
                f"Cannot write {path}: this model has an encoder and a decoder, so it needs a "
                "folder. Give a name with no suffix."
            )
        if not names_a_file(path):
            graphs = quantized_files(Path(path)).values()
            # A file names the tool that wrote it in its first bytes.
            is_ours = graphs and all(b"eightfold" in read_head(x, OutputError) for x in graphs)
            check_folder(path, self._names() if is_ours else ())

    def save(self, path: PathLike, artifacts: Mapping[str, Artifact]) -> None:
        self.check(path)
        if tuple(artifacts) != self.parts:
            raise OutputError(f"Cannot write {path}: this is one graph of a model. Name it .onnx.")
        if any(artifact.backend.suffix != ".onnx" for artifact in artifacts.values()):
            raise OutputError(f"Cannot write {path}: a folder is for ONNX. Name it .tflite.")
        with atomic_folder(path) as folder:
            (folder / "onnx").mkdir()
            for part, artifact in artifacts.items():
                artifact.save(folder / file_name(part))
            for name, content in self.side_files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

    def _names(self) -> list[str]:
        """The files that saving replaces. A large graph has external data."""
        graphs = (f"{file_name(part)}{end}" for part in PARTS for end in ("", ".data"))
        return [*self.side_files, *graphs, GENAI_CONFIG]


def genai_config(inputs: Mapping[str, Any], config: Any, generation: Any) -> bytes:
    """The settings that onnxruntime-genai needs to run a decoder that takes `inputs`."""
    layers = inputs["cache"].layers
    end = config.vocab_size - 1 if generation.eos_token_id is None else generation.eos_token_id
    first_end = end[0] if isinstance(end, list) else end
    length = getattr(config, "max_position_embeddings", None) or 2048
    graph = {
        "filename": file_name(MODEL),
        "session_options": {"provider_options": []},
        "head_size": layers[0].keys.shape[3],
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": layers[0].keys.shape[1],
        "num_hidden_layers": len(layers),
        "inputs": {name: name for name in inputs if name != "cache"}
        | {f"past_{x}_names": f"{PAST}.%d.{x}" for x in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{x}_names": f"{PRESENT}.%d.{x}" for x in ("key", "value")},
    }
    model = {
        "type": "decoder",
        "decoder": graph,
        "context_length": length,
        "vocab_size": config.vocab_size,
        "bos_token_id": first_end if generation.bos_token_id is None else generation.bos_token_id,
        "eos_token_id": end,
        "pad_token_id": first_end if generation.pad_token_id is None else generation.pad_token_id,
    }
    sampling = ("do_sample", "repetition_penalty", "temperature", "top_k", "top_p")
    search = {x: getattr(generation, x) for x in sampling if getattr(generation, x) is not None}
    # Only ONNX Runtime's own attention operator can write into the cache that it reads.
    search |= {"max_length": length, "past_present_share_buffer": False}
    return json.dumps({"model": model, "search": search}, indent=2).encode()
