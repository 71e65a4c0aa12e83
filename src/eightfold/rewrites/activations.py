"""The canonical forms of activations, whose operators all have integer kernels.

    hard-swish   x * HardSigmoid(x)
    PReLU        x + Relu((slope - 1) * x), or LeakyRelu where all the slopes are equal
    a * x + b    BatchNormalization, or nothing where it changes nothing

The last node of the old form keeps its name and its result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.graph.curves import Curve, curves_from
from eightfold.graph.editing import name_of, recast
from eightfold.graph.float_graph import Edit
from eightfold.rewrites.affines import add_affine, make_affine
from eightfold.rewrites.base import Rewrite, Rewriter


def _hard_swish(rewriter: Rewriter, curve: Curve) -> None:
    host, x = curve.nodes[-1], curve.source
    gate = rewriter.add("HardSigmoid", [x], f"{host.name}/gate", alpha=1 / 6, beta=0.5)
    gate.type, gate.shape = x.type, x.shape
    rewriter.mark(gate, Edit("part", host=name_of(host)))
    recast(host, "Mul", [x, gate])


def _rewrite_as_leaky_relu(rewriter: Rewriter, curve: Curve) -> None:
    recast(curve.nodes[-1], "LeakyRelu", [curve.source], alpha=float(_prelu_slopes(curve)[0]))


def _rewrite_prelu_with_relu(rewriter: Rewriter, curve: Curve) -> None:
    """Write PReLU as x + Relu((slope - 1) * x). Slopes above one need a second affine."""
    host, x, slopes = curve.nodes[-1], curve.source, _prelu_slopes(curve)
    is_steep = slopes.max() > 1
    negative = add_affine(rewriter, host, "negative", x, -1 if is_steep else slopes - 1)
    part = rewriter.add("Relu", [negative], f"{host.name}/rectified")
    part.type, part.shape = negative.type, negative.shape
    rewriter.mark(part, Edit("part", host=name_of(host)))
    if is_steep:
        part = add_affine(rewriter, host, "sloped", part, 1 - slopes)
    recast(host, "Add", [x, part])


def _rewrite_as_affine(rewriter: Rewriter, curve: Curve) -> None:
    affine = curve.affine()
    assert affine is not None
    make_affine(rewriter, curve.nodes[-1], curve.source, *affine)


def _rewrite_as_gelu(rewriter: Rewriter, curve: Curve) -> None:
    """Write ONNX Runtime's own Gelu, since the standard one would need opset 20."""
    recast(host := curve.nodes[-1], "Gelu", [curve.source])
    host.domain = "com.microsoft"
    rewriter.graph.opset_imports[host.domain] = 1


def _remove_identity(rewriter: Rewriter, curve: Curve) -> None:
    rewriter.mark_folded(curve.nodes, curve.nodes[0].predecessors()[0])
    curve.result.replace_all_uses_with(curve.source)
    rewriter.graph.remove(curve.nodes[-1], safe=True)


def _prelu_slopes(curve: Curve) -> Array:
    slopes = curve.slopes()
    return np.zeros(1) if slopes is None else slopes


def _is_decomposed_hard_swish(curve: Curve) -> bool:
    return len(curve.nodes) > 2 and curve.is_hard_swish()


def _is_prelu(curve: Curve) -> bool:
    is_bent = _prelu_slopes(curve).any() and curve.affine() is None
    return bool(is_bent and [node.op_type for node in curve.nodes] != ["LeakyRelu"])


def _is_leaky_relu(curve: Curve) -> bool:
    return _is_prelu(curve) and not np.ptp(_prelu_slopes(curve))


def _is_removable_identity(curve: Curve) -> bool:
    affine = curve.affine()
    is_identity = affine and (affine[0] == 1).all() and not affine[1].any()
    return bool(is_identity and not curve.result.is_graph_output())


def _is_affine(curve: Curve) -> bool:
    is_canonical = [node.op_type for node in curve.nodes] == ["BatchNormalization"]
    return not is_canonical and curve.affine() is not None


@dataclass(frozen=True)
class Form:
    """A canonical form for targets with `kernel`. One that `helps_in_float` is always faster."""

    fits: Callable[[Curve], bool]
    write: Callable[[Rewriter, Curve], None]
    kernel: str
    helps_in_float: bool = False


# Files store these forms' names, so never rename them. The first form that fits is taken.
FORMS = {
    "hard_swish": Form(_is_decomposed_hard_swish, _hard_swish, "HardSigmoid", helps_in_float=True),
    "gelu": Form(lambda x: len(x.nodes) > 1 and x.is_gelu(), _rewrite_as_gelu, "Gelu"),
    "leaky": Form(_is_leaky_relu, _rewrite_as_leaky_relu, "LeakyRelu"),
    "prelu": Form(_is_prelu, _rewrite_prelu_with_relu, "BatchNormalization"),
    "nothing": Form(_is_removable_identity, _remove_identity, "Mul", helps_in_float=True),
    "affine": Form(_is_affine, _rewrite_as_affine, "BatchNormalization"),
}


@dataclass(frozen=True, eq=False)
class Canonicalize(Rewrite):
    """Replaces the elementwise function that `nodes` compute by one of the `FORMS`."""

    name = "spell"
    form: str
    nodes: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        old = [rewriter.nodes[name] for name in self.nodes]
        source = next(value for value in old[0].inputs if value and value.const_value is None)
        curves = [curve for curve in curves_from(source) if {*curve.nodes} == {*old}]
        # QAT moves the constants, so equal slopes may have diverged, or no form may fit any more.
        for form in (FORMS[self.form], FORMS["prelu"]):
            if curves and form.fits(curves[0]):
                host = old[-1]
                rewriter.mark_folded(old[:-1], host)
                rewriter.mark(host, Edit("recast"))
                # A quantizer on one of the host's old edges would not round its new inputs.
                rewriter.float_graph.moved_edges |= {(name_of(host), at): () for at in (0, 1)}
                form.write(rewriter, curves[0])
                rewriter.graph.remove(old[:-1], safe=True)
                return
