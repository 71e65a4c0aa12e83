"""Probing a file neither keeps its tensors nor stands in for the file itself."""

import tracemalloc

import eightfold as ef
from tests.debugging.cases import IMAGES, chain, debugged
from tests.support import model_from, normal, run, sqnr


def test_the_layers_tensors_are_not_kept():
    layers = " ".join(f"t{i + 1} = Conv(t{i}, w)" for i in range(12))
    model = model_from(
        f"""g (float[N, 1, 16, 16] x) => (float[N, 16, 1, 1] y) {{
            t0 = Conv(x, first) {layers} y = GlobalAveragePool(t12)
        }}""",
        first=(16, 1, 1, 1),
        w=normal(16, 16, 1, 1, scale=0.25),
    )
    file = ef.quantize(model, normal(8, 1, 16, 16)).model

    def peak(samples):
        images = normal(samples, 1, 16, 16)
        tracemalloc.start()
        debugged(model, images, quantized_model=file)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(2)
    one_layer = 16 * 16 * 16 * 4
    assert peak(128) - peak(64) < 64 * one_layer


def test_model_metrics_see_the_untouched_file():
    result, seen = ef.quantize(chain(), IMAGES), []
    metrics = {"spy": lambda _, quantized: seen.append(quantized[0]) or 0.0}
    options = ef.QuantizationDebugOptions(model_debug_metrics=metrics)
    debugged(data=IMAGES[:1], options=options, quantized_model=result.model)
    assert sqnr(run(result, IMAGES[:1]), seen[0]) > 200
