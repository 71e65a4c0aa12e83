"""Loads a Hugging Face model with its processor, or says why it cannot be loaded."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers

from eightfold.errors import ModelError, listing
from eightfold.files import read_head, scratch_folder
from eightfold.frontends.huggingface import hub_name
from eightfold.graph.logs import log_level
from eightfold.progress import step

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.tiktoken"]
_WEIGHTS = (["model*.safetensors"], ["pytorch_model*.bin"])
# What `save_pretrained` does not write, but older clients and Sentence Transformers read.
_ALSO_COPIED = (
    "added_tokens.json merges.txt normalizer.json special_tokens_map.json spiece.model "
    "tokenizer.model vocab.json vocab.txt config_sentence_transformers.json modules.json "
    "sentence_bert_config.json *_Pooling/config.json *_Dense/*"
).split()
_TOKENIZER = "tokenizer_config.json"
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Transformers' progress bars, and its notes on what only our own calls cause."""
    shows_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with log_level(logging.ERROR, "transformers"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="transformers")
            yield
    finally:
        if shows_bars:
            transformers.logging.enable_progress_bar()


@step("Loading the model")
def load(given: Any, trust: bool) -> tuple[Any, Any]:
    """A private float32 copy of the model on the CPU, and its tokenizer or processor."""
    with quiet():
        if isinstance(given, str | os.PathLike):
            name = hub_name(given)
            folder = Path(given) if name is None else _download(name, trust)
            model = _model_in(folder, f"hf://{name}" if name else str(given), trust)
            processor = _processor_of(model, trust)
        else:
            model, processor = given if isinstance(given, tuple) else (given, None)
            processor = _processor_of(model, trust) if processor is None else processor
            model = _copy_of(model)
        _require_supported(model)
        if type(model).__name__.endswith("ForSequenceClassification"):
            _require_padding(model, processor)
        # Eager attention is plain matrix products, and batched experts have no loop in Python.
        model.set_attn_implementation("eager")
        if any("Experts" in type(module).__name__ for module in model.modules()):
            model.set_experts_implementation("batched_mm")
    return model.eval().requires_grad_(False), processor


def side_files(model: Any, processor: Any, is_as_saved: bool) -> dict[str, bytes]:
    """The model's settings and its processor's files, by their paths in a model's folder.

    If the model `is_as_saved`, its folder's own files are taken, since older clients cannot read
    all that this Transformers writes.
    """
    with scratch_folder() as folder, quiet():
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
        processor.save_pretrained(folder, save_jinja_files=False)
        # Transformers.js reads these from a file of their own, where a processor nests them.
        for part in ("feature_extractor", "image_processor"):
            if nested := getattr(processor, part, None):
                nested.save_pretrained(folder)
        files = _contents(folder, ["**/*"])
    source = Path(model.name_or_path)
    code = [
        f"{x.rpartition('.')[0]}.py"
        for x in getattr(config, "auto_map", {}).values()
        if "/" not in x
    ]
    own = _contents(source, [*files, *code, "*.jinja", *_ALSO_COPIED]) if is_as_saved else {}
    if _TOKENIZER in files:
        own[_TOKENIZER] = _tokenizer_settings(files[_TOKENIZER], own.get(_TOKENIZER))
    return files | own


def _contents(folder: Path, patterns: list[str]) -> dict[str, bytes]:
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _tokenizer_settings(written: bytes, own: bytes | None) -> bytes:
    """The tokenizer's settings, in the form that both Transformers 4 and Transformers.js read."""
    # An old model's own file leaves out what its Python class knows, such as the padding token.
    settings = json.loads(written) | json.loads(own or "{}")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return json.dumps(settings, indent=2).encode()


@step("Downloading")
def _download(name: str, trust: bool) -> Path:
    repository, _, revision = name.partition("@")
    patterns = [*_SETTINGS, "*.py"] if trust else _SETTINGS
    try:
        for weights in _WEIGHTS:
            found = hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=[*patterns, *weights]
            )
            if any(Path(found).glob(weights[0])):
                break
    except hub.errors.HFValidationError as cause:
        raise ModelError(f"hf://{name} is not a model's name. Write hf://org/name.") from cause
    except OSError as cause:
        raise ModelError(f"Cannot download hf://{name}: {_why_not_downloaded(cause)}") from cause
    return Path(found)


def _why_not_downloaded(error: BaseException) -> str:
    causes = (error, error.__cause__)
    if any(isinstance(x, hub.errors.GatedRepoError) for x in causes):
        return "it is gated. Accept its terms on its page, and log in with `hf auth login`."
    if any(isinstance(x, hub.errors.RevisionNotFoundError) for x in causes):
        return "it has no such revision. Check what follows the @."
    if any(isinstance(x, hub.errors.RepositoryNotFoundError) for x in causes):
        return "there is no such model. Check the name; for a private one, run `hf auth login`."
    if refusal := next((x for x in causes if isinstance(x, hub.errors.HfHubHTTPError)), None):
        return f"the hub answered {refusal.response.status_code}. Check the name and your access."
    return f"{str(error).splitlines()[0]} Check the connection, or pass a local folder."


def _model_in(folder: Path, label: str, trust: bool) -> Any:
    if not (folder / "config.json").is_file():
        raise ModelError(
            f"{label} has no config.json, so it is no whole Transformers model. For an adapter, "
            "merge it into its model and save that."
        )
    for weights in (file for (pattern,) in _WEIGHTS for file in folder.glob(pattern)):
        read_head(weights, ModelError)
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        # A sentence encoder may still name the class of its pretraining, whose head it has lost.
        is_pretraining = any(x.endswith("ForMaskedLM") for x in settings.get("architectures") or ())
        if is_pretraining and (folder / "modules.json").is_file():
            del settings["architectures"]
        kind = _class_for(settings, label, trust)
        model, report = kind.from_pretrained(
            folder,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=trust,
            output_loading_info=True,
        )
    except (ModelError, MemoryError):
        raise
    except Exception as cause:  # Transformers, safetensors and PyTorch share no narrower base.
        raise ModelError(f"Transformers cannot load {label}: {cause}") from cause
    if missing := sorted(x for x in report["missing_keys"] if "pooler." not in x):
        raise ModelError(
            f"{label} lacks the weights {listing(missing, 3)} of a {type(model).__name__}, which "
            "would be random. Correct `architectures` in its config.json, or save it again."
        )
    if report["missing_keys"] and hasattr(model, "pooler"):
        model.pooler = None  # Many sentence encoders are saved without the pooler of their class.
    return model


def _class_for(settings: dict[str, Any], label: str, trust: bool) -> Any:
    if "quantization_config" in settings:
        raise ModelError(f"{label} is quantized already. Pass the float model that it came from.")
    name, own_code = (settings.get("architectures") or [""])[0], settings.get("auto_map", {})
    if name and hasattr(transformers, name) and not (own_code and trust):
        return getattr(transformers, name)
    if own_code and not trust:
        raise ModelError(
            f"{label} brings Python code of its own, which runs only if you allow it. If you trust "
            "it, pass --trust, or load it with trust_remote_code=True and pass the model."
        )
    if own_code:
        own = [auto for auto, path in own_code.items() if path.endswith(f".{name}")]
        known = (x for x in (*own, *_AUTO_CLASSES) if x in own_code)
        return getattr(transformers, next(known, "AutoModel"))
    if name or settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{label} is not supported: Transformers {transformers.__version__} has no "
            f"{name or settings.get('model_type') or 'class for it'}. Upgrade Transformers."
        )
    return transformers.AutoModel


def _processor_of(model: Any, trust: bool) -> Any:
    source = model.name_or_path
    problem = (
        f"The {type(model).__name__}{f' from {source}' if source else ''} has no tokenizer or "
        "processor beside it. Save one there, or pass both: ef.quantize((model, tokenizer), data)."
    )
    is_text = model.main_input_name == "input_ids"
    loader = transformers.AutoTokenizer if is_text else transformers.AutoProcessor
    # The processor of a model for sound has a tokenizer, which a classifier's folder lacks.
    has_vocabulary = any(Path(source).glob("tokenizer*")) or not Path(source).is_dir()
    if model.main_input_name in ("input_features", "input_values") and not has_vocabulary:
        loader = transformers.AutoFeatureExtractor
    try:
        processor = loader.from_pretrained(source, local_files_only=True, trust_remote_code=trust)
    except (ImportError, OSError, TypeError, ValueError) as cause:
        raise ModelError(f"{problem} ({str(cause).strip().splitlines()[0]})") from cause
    # Without its files, a tokenizer loads with only its special tokens.
    if is_text and len(processor) <= len(processor.all_special_tokens) + 1:
        raise ModelError(problem)
    return processor


def _copy_of(model: Any) -> Any:
    if hasattr(model, "eightfold_quantizers"):
        raise ModelError("This is a QAT model. Export it with `convert`.")
    if getattr(model, "is_quantized", False):
        raise ModelError("The model is quantized already. Pass the float model that it came from.")
    return copy.deepcopy(model).to("cpu", torch.float32)


def _require_padding(model: Any, tokenizer: Any) -> None:
    """A classifier on a decoder finds each text's last token by the id of the padding."""
    if getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = getattr(tokenizer, "pad_token_id", None)
    if getattr(model.config, "pad_token_id", 0) is None:
        raise ModelError(
            f"The {type(model).__name__} cannot take a batch, since it has no padding token. Set "
            "`pad_token_id` in its config to the one that it was trained with."
        )


def _require_supported(model: Any) -> None:
    others = [x for x in ("vision_config", "audio_config") if hasattr(model.config, x)]
    if others and hasattr(model.config, "text_config"):
        raise ModelError(
            f"{type(model).__name__} is not supported: it takes text together with images or "
            "sound. Quantize its parts as PyTorch modules, with tensors for data."
        )
