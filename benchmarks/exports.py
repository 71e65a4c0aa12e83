"""Models of `transformers`, exported as their users export them, and kept in the shared cache.

Importing this loads PyTorch, so tasks reach it through `tasks.base.exported`, only on a miss.
"""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


class Call(torch.nn.Module):
    """Gives the exporters what they need: positional tensors in, and a tuple of tensors out."""

    def __init__(self, net, function: Callable):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, *inputs):
        return self.function(self.net, *inputs)


def write(path, net, function, example: dict, outputs: list[str], axes=None, dynamo=False) -> None:
    old = {"opset_version": 17, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            Call(net, function).eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=outputs,
            dynamo=dynamo,
            **({"external_data": False, "verbose": False} if dynamo else old),
        )


def tie(path: Path) -> None:
    """The old exporter stores a tied head twice. Put it behind a Transpose, as Optimum does."""
    model = onnx.load(path)
    graph = model.graph
    head = next(node for node in graph.node if "logits" in node.output).input[1]
    copy = next(x for x in graph.initializer if x.name == head)
    table = next(x for x in graph.initializer if list(x.dims) == list(copy.dims)[::-1])
    assert np.array_equal(onnx.numpy_helper.to_array(table).T, onnx.numpy_helper.to_array(copy))
    graph.initializer.remove(copy)
    graph.node.insert(
        0, onnx.helper.make_node("Transpose", [table.name], [head], "tie", perm=[1, 0])
    )
    onnx.save(model, path)


def load(kind: str, name: str):
    return getattr(hf, kind).from_pretrained(name, attn_implementation="eager", dtype=torch.float32)


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.int64)


def text_encoder(path: Path, kind: str, name: str, inputs: list[str], tokens: int, dynamo=False):
    def function(net, *values):
        return net(**dict(zip(inputs, values, strict=True)))[0]

    example = {each: ones(1, tokens) for each in inputs}
    example["attention_mask"][0, -3:] = 0  # With no padding, the trace would drop the mask.
    write(path, load(kind, name), function, example, ["output"], dynamo=dynamo)


def image_model(path: Path, kind: str, name: str, field: str = "logits", dynamo=False) -> None:
    example = {"input": torch.zeros(1, 3, 224, 224)}
    write(path, load(kind, name), lambda net, x: net(x)[field], example, [field], dynamo=dynamo)


def _from_timm(weights: dict) -> dict:
    """A ResNet's weights under the names of `transformers`: timm itself needs torchvision."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    rules = {
        r"^(conv|bn)1": lambda m: f"embedder.embedder.{parts[m[1]]}",
        r"^layer(\d)": lambda m: f"encoder.stages.{int(m[1]) - 1}.layers",
        r"(conv|bn)(\d)": lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}",
        r"downsample\.(\d)": lambda m: f"shortcut.{parts[m[1]]}",
    }
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, key): x for key, x in weights.items()}
    return weights


def resnet50(path: Path) -> None:
    weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    net = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    net.classifier[1].load_state_dict({x: weights.pop(f"fc.{x}") for x in ("weight", "bias")})
    net.resnet.load_state_dict(_from_timm(weights))
    example = {"input": torch.zeros(1, 3, 224, 224)}
    write(path, net, lambda net, x: net(x).logits, example, ["logits"])


def efficientnet_b0(path: Path) -> None:
    """timm's weights, with the blocks that their names and shapes imply."""
    weights = load_file(hf_hub_download("timm/efficientnet_b0.ra_in1k", "model.safetensors"))
    net, ops = torch.nn.Module(), torch.nn.functional
    for key, value in weights.items():
        net.register_buffer(key.replace(".", "_"), value)
    blocks = sorted({key[:11] for key in weights if key.startswith("blocks.")})

    def run(net, x):
        def get(layer: str, *parts: str) -> list:
            return [getattr(net, f"{layer}.{part}".replace(".", "_")) for part in parts]

        def conv(x, layer: str, norm: str, stride: int = 1):
            *_, inputs, _, side = weights[f"{layer}.weight"].shape
            groups = len(weights[f"{layer}.weight"]) if inputs == 1 else 1
            x = ops.conv2d(x, *get(layer, "weight"), None, stride, side // 2, 1, groups)
            return ops.batch_norm(x, *get(norm, "running_mean", "running_var", "weight", "bias"))

        x = ops.silu(conv(x, "conv_stem", "bn1", 2))
        for at in blocks:
            stage, is_first = int(at[7]), at[9] == "0"
            y = ops.silu(conv(x, f"{at}conv_pw", f"{at}bn1")) if stage else x
            stride = 2 if is_first and stage in (1, 2, 3, 5) else 1
            y = ops.silu(conv(y, f"{at}conv_dw", f"{at}bn{2 if stage else 1}", stride))
            gate = ops.conv2d(y.mean((2, 3), True), *get(f"{at}se.conv_reduce", "weight", "bias"))
            y = (
                y
                * ops.conv2d(
                    ops.silu(gate), *get(f"{at}se.conv_expand", "weight", "bias")
                ).sigmoid()
            )
            y = (
                conv(y, f"{at}conv_pwl", f"{at}bn3")
                if stage
                else conv(y, f"{at}conv_pw", f"{at}bn2")
            )
            x = y if is_first else x + y
        x = ops.silu(conv(x, "conv_head", "bn2")).mean((2, 3))
        return ops.linear(x, *get("classifier", "weight", "bias"))

    write(path, net, run, {"input": torch.zeros(1, 3, 224, 224)}, ["logits"])


def detr(path: Path, side: int) -> None:
    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    prefix = "model.backbone.conv_encoder.model."
    inner = {x.removeprefix(prefix): weights.pop(x) for x in list(weights) if x.startswith(prefix)}
    weights |= {prefix + key: x for key, x in _from_timm(inner).items()}
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    net, notes = hf.DetrForObjectDetection.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not notes["missing_keys"], notes
    example = {"input": torch.zeros(1, 3, side, side)}
    write(path, net, lambda net, x: net(x)[:2], example, ["logits", "boxes"])


def t5(path: Path, name: str) -> None:
    """The encoder and the decoder in one graph, with no cache."""

    def function(net, ids, mask, decoded):
        return net(ids, mask, decoder_input_ids=decoded, use_cache=False).logits

    example = {"input_ids": ones(1, 9), "attention_mask": ones(1, 9), "decoder_ids": ones(1, 5)}
    example["attention_mask"][0, -1] = 0
    axes = {x: {1: "source"} for x in example} | {
        x: {1: "target"} for x in ("decoder_ids", "logits")
    }
    write(path, load("AutoModelForSeq2SeqLM", name), function, example, ["logits"], axes)


def fixed_causal(path: Path, name: str, tokens: int) -> None:
    def function(net, ids, mask):
        return net(ids, attention_mask=mask, use_cache=False).logits

    example = {"input_ids": ones(1, tokens), "attention_mask": ones(1, tokens)}
    write(path, load("AutoModelForCausalLM", name), function, example, ["logits"])
    tie(path)


def _entries(prefix: str, layers: int, *shape: int) -> dict:
    names = (f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value"))
    return {name: torch.zeros(shape) for name in names}


def _cache(tensors: tuple):
    return hf.DynamicCache(list(zip(tensors[::2], tensors[1::2], strict=True)))


def _flat(cache) -> list:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _write_decoder(path: Path, net, function: Callable, example: dict) -> None:
    """One graph serves the prompt, with an empty past, and every later step."""
    past = [name for name in example if name.startswith("past")]
    present = [name.replace("past", "present") for name in past]
    axes = {name: {1: "tokens"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {name: {2: "past"} for name in past} | {name: {2: "total"} for name in present}
    if "attention_mask" in example:
        axes["attention_mask"] = {1: "total"}
    write(path, net, function, example, ["logits", *present], axes)
    tie(path)


def cached_causal(path: Path, name: str) -> None:
    def function(net, ids, mask, positions, *past):
        result = net(ids, mask, positions, past_key_values=_cache(past), use_cache=True)
        return result.logits, *_flat(result.past_key_values)

    net = load("AutoModelForCausalLM", name)
    config = net.config
    example = {"input_ids": ones(1, 3), "attention_mask": ones(1, 8), "position_ids": ones(1, 3)}
    shape = (1, config.num_key_value_heads, 5, config.head_dim)
    _write_decoder(
        path, net, function, example | _entries("past", config.num_hidden_layers, *shape)
    )


def _whisper(name: str):
    net = load("WhisperForConditionalGeneration", name)
    return net, net.config.decoder_layers, net.config.decoder_attention_heads


def whisper_encoder(path: Path, name: str, dynamo=False) -> None:
    net, example = _whisper(name)[0].model.encoder, {"input": torch.zeros(1, 80, 3000)}
    write(path, net, lambda net, x: net(x)[0], example, ["states"], dynamo=dynamo)


def whisper_cross(path: Path, name: str) -> None:
    """The keys and values of the encoder's states, which the decoder reads at every step."""
    net, layers, heads = _whisper(name)

    def function(blocks, states):
        parts = [x for each in blocks for x in (each.encoder_attn.k_proj, each.encoder_attn.v_proj)]
        return tuple(part(states).view(1, 1500, heads, 64).transpose(1, 2) for part in parts)

    example = {"states": torch.zeros(1, 1500, net.config.d_model)}
    write(path, net.model.decoder.layers, function, example, list(_entries("cross", layers)))


def whisper_decoder(path: Path, name: str) -> None:
    net, layers, heads = _whisper(name)

    def function(net, ids, positions, *tensors):
        cache = hf.EncoderDecoderCache(_cache(tensors[: 2 * layers]), _cache(tensors[2 * layers :]))
        unread = torch.zeros(1, 1500, net.config.d_model)  # Its keys and values are in the cache.
        states = net.model.decoder(
            ids, encoder_hidden_states=unread, past_key_values=cache, position_ids=positions
        )[0]
        return net.proj_out(states), *_flat(cache.self_attention_cache)

    example = {"input_ids": ones(1, 3), "position_ids": ones(1, 3)}
    example |= _entries("past", layers, 1, heads, 5, 64)
    _write_decoder(path, net, function, example | _entries("cross", layers, 1, heads, 1500, 64))
