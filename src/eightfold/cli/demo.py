"""`eightfold demo`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from eightfold.cli.output import Outcome, table

Folder = Annotated[Path, Option("--out", metavar="DIR", help="Where to write the files.")]
Quick = Annotated[
    bool, Option("--quick", help="Use a tenth of the images, to check an installation.")
]


def demo(out: Folder = Path("eightfold-demo"), quick: Quick = False) -> Outcome:
    """Quantize and fine-tune a small Fashion-MNIST network.

    Needs the keras extra, and no download. Writes float.onnx, int8.onnx and report.html.
    """
    from eightfold.demo.walkthrough import run

    result = run(out, share=0.1 if quick else 1)
    baseline = result.models[0]
    rows = [
        (
            model.name,
            f"{model.accuracy:.2%}",
            f"{model.top1_agreement:.2%}",
            f"{model.bytes / 1e6:.2f} MB ({model.bytes / baseline.bytes:.2f})",
            f"{model.latency_ms:.3f} ms ({model.latency_ms / baseline.latency_ms:.2f})",
            f"{model.integer_kernels} of {model.layers}",
            model.verdict or "",
        )
        for model in result.models
    ]
    floats, int8, report = result.files
    blocks = (
        table(
            ("Model", "Accuracy", "Agrees", "Size", "Latency", "Integer kernels", "Verdict"), rows
        ),
        f"Accuracy is on {result.test_images:,} Fashion-MNIST test images (Zalando; MIT licence).\n"
        "Agrees is how often a model picks the float model's class.\n"
        f"Latency is for one image on one thread, in {result.runtime}.",
        f"Wrote {floats} and the fine-tuned {int8}.\nOpen {report} to see what each layer loses.",
    )
    return Outcome(asdict(result), blocks)
