"""Quantizes a Hugging Face decoder with no data, and generates text in onnxruntime-genai.

It needs the extra `huggingface`, and `pip install onnxruntime-genai`.
Run `python examples/language_model.py`.
"""

import argparse
from pathlib import Path

import eightfold as ef

# Importing Eightfold first turns off ONNX Runtime's telemetry.
import onnxruntime_genai as genai  # isort: skip
from transformers import AutoTokenizer  # isort: skip


def main(arguments=None) -> tuple[float, str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--output", type=Path, default="model-int8", help="the folder to write")
    options = parser.parse_args(arguments)

    result = ef.quantize(options.model)
    result.save(options.output)
    divergence = result.check.generation.kl_divergence
    print(f"KL divergence from the float model: {divergence:.4f} nats")

    text = generate(options.output, options.prompt)
    print(text)
    return divergence, text


def generate(folder: Path, prompt: str, new_tokens: int = 24) -> str:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), genai.Model(str(folder))
    tokens = tokenizer.encode(prompt)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(tokens) + new_tokens, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokens)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0))


if __name__ == "__main__":
    main()
