"""What Eightfold keeps in a .tflite file's metadata: the plan, and the ends that it has turned."""

import json
from dataclasses import replace

import numpy as np

from eightfold.backends.litert.model import Model, Operator, Quantization, Tensor
from eightfold.plan import METADATA_KEY, Plan, readable_plan

CHANNELS_LAST = "eightfold.channels_last"
"""Lists the `inputs` and the `outputs` whose second axis was moved to the end."""


def plan_for(model: Model, plan: Plan) -> str:
    """The plan as JSON. It names the tensors that hold each site's qparams, where one does."""
    holders = {_key(x.quantization): x.name for x in model.tensors() if x.quantization}
    calibrated = (site for site in plan.sites if site.scale is not None)
    found = {site.name: holders.get(_key(Quantization.of(*site.qparams))) for site in calibrated}
    return plan.to_json({site: (f"{x}/scale", f"{x}/zero") for site, x in found.items() if x})


def _key(codes: Quantization) -> Quantization:
    return replace(codes, axis=0)


def plan_in(model: Model) -> Plan | None:
    arrays = {
        f"{tensor.name}/{role}": array.squeeze()
        for tensor in model.tensors()
        if (codes := tensor.quantization)
        for role, array in (("scale", codes.scale), ("zero", codes.zero_point))
    }
    return readable_plan(model.metadata.get(METADATA_KEY), arrays)


def turned_ends(model: Model) -> tuple[list[str], list[str]]:
    turned = json.loads(model.metadata.get(CHANNELS_LAST, "{}"))
    return turned.get("inputs", []), turned.get("outputs", [])


def in_source_layout(model: Model) -> Model:
    """The model with the ends that its source had, by a TRANSPOSE at each one that was turned."""
    ends, steps = (dict(model.inputs), dict(model.outputs)), (list[Operator](), list[Operator]())
    for side, names in enumerate(turned_ends(model)):
        for name in names:
            inner = ends[side][name]
            perm = np.array([0, len(inner.shape) - 1, *range(1, len(inner.shape) - 1)], np.int32)
            ends[side][name] = outer = replace(inner, shape=tuple(inner.shape[i] for i in perm))
            perm = perm if side else np.argsort(perm).astype(np.int32)
            order = Tensor(f"{name}/perm", perm.dtype, perm.shape, perm)
            source, result = (inner, outer) if side else (outer, inner)
            steps[side].append(
                Operator("TRANSPOSE", [source, order], [result], name=f"{name}/turn")
            )
    return Model(*ends, [*steps[0], *model.operators, *steps[1]], model.metadata, model.signature)
