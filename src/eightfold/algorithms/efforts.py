"""The efforts: each is a list of passes."""

from dataclasses import dataclass

from eightfold.algorithms.bias_correction import correct_biases
from eightfold.algorithms.gptq import gptq
from eightfold.algorithms.patch_embedding import patches_to_matmul
from eightfold.algorithms.qparams import scale_activations, scale_weights
from eightfold.algorithms.scale_search import choose_mse_ranges, search_weight_scales
from eightfold.algorithms.smooth_quant import equalize, smooth_quant
from eightfold.passes import Pass


@dataclass(frozen=True)
class Effort:
    """The passes to run, and the statistics that they need beyond the quanters' own."""

    passes: tuple[Pass, ...]
    moments: bool = False
    thorough: bool = False


_QPARAMS = (scale_activations, scale_weights)
_BIASES = (correct_biases, patches_to_matmul)

EFFORTS = {
    "fast": Effort(_QPARAMS),
    "default": Effort((smooth_quant, *_QPARAMS, search_weight_scales, *_BIASES), moments=True),
    "high": Effort(
        (equalize, choose_mse_ranges, *_QPARAMS, search_weight_scales, gptq, *_BIASES),
        moments=True,
        thorough=True,
    ),
}
