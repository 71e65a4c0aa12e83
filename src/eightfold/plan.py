"""The quantization plan: plain, versioned data that says what is quantized, how, and why."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.errors import EightfoldError, ModelError, check_version
from eightfold.files import PathLike, atomic_write, read_head

if TYPE_CHECKING:
    from eightfold.quanters import QuanterFactory

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
METADATA_KEY = "eightfold.plan"
FASTER_IN_FLOAT = "the model is faster with it in float"
"""The reason of a layer that the cost model left in float. Files store it, so never reword it."""

Edge = tuple[str, int]
"""A node's name, and the index of one of its inputs."""

Status = Literal["integer", "partial", "float", "folded"]


class Origin(StrEnum):
    """What chose a site's format and range."""

    GLOBAL = "global"
    RULE = "rule"
    TRAINED = "trained"
    CONSTANT = "constant"


class StalePlanError(ModelError):
    """A file's plan names initializers that the file no longer has."""


@dataclass(frozen=True)
class Site:
    """One quantizer: a place where a tensor becomes integer codes.

    An `output` site serves every reader of its tensor; an `input` or `weight` site serves `edges`.
    Sites with the same `group` share one scale. `layer` is the one whose `rule` chose the format.
    `rule` is for people to read, and `origin` for programs.
    `quanter` is for calibration and is not stored; a site without one copies its group's scale.
    """

    kind: Literal["weight", "input", "output"]
    tensor: str
    format: Format
    layer: str
    edges: tuple[Edge, ...] = ()
    group: str | None = None
    rule: str = "global"
    origin: Origin = Origin.GLOBAL
    quanter: QuanterFactory | None = field(default=None, compare=False, repr=False)
    scale: Array | None = field(default=None, compare=False, repr=False)
    zero_point: Array | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        """The site's name, unique within a plan."""
        return "{}[input {}]".format(*self.edges[0]) if self.edges else self.tensor

    @property
    def qparams(self) -> tuple[Array, Array]:
        """The scale and the zero point, which calibration or training has filled in."""
        if self.scale is None or self.zero_point is None:
            raise ModelError(f"The site {self.name!r} has no scale: it was not calibrated.")
        return self.scale, self.zero_point

    def with_qparams(self, scale: Any, zero_point: Any) -> Site:
        scale = np.asarray(scale, np.float32)
        zero_point = np.broadcast_to(zero_point, scale.shape).astype(self.format.storage)
        return replace(self, scale=scale, zero_point=zero_point)


@dataclass(frozen=True)
class Layer:
    """One node's status, with the reason unless it runs in integers as its rule asked.

    A `partial` layer computes in float, on weights or inputs that were rounded. A `pinned`
    layer is one that a rule keeps out of integer kernels.
    """

    name: str
    op_type: str
    status: Status
    reason: str = ""
    pinned: bool = False


@dataclass(frozen=True)
class Plan:
    """Every quantizer site of a model, and the status of each of its layers."""

    target: str
    sites: tuple[Site, ...]
    layers: tuple[Layer, ...]

    @property
    def float_layers(self) -> dict[str, str]:
        """The reason for each layer that does not run in integers."""
        return {x.name: x.reason for x in self.layers if x.status in ("float", "partial")}

    @property
    def integer_layers(self) -> set[str]:
        return {layer.name for layer in self.layers if layer.status == "integer"}

    @property
    def weighted_layers(self) -> set[str]:
        """The layers whose weights are quantized."""
        return {site.layer for site in self.sites if site.kind == "weight"}

    @property
    def per_token_layers(self) -> set[str]:
        """The layers with quantized weights whose input gets a scale for each token."""
        readers = {name for x in self.sites if x.format.is_per_token for name, _ in x.edges}
        return readers & self.weighted_layers

    @property
    def is_trained(self) -> bool:
        """Whether the plan's scales come from quantization-aware training."""
        return any(site.origin is Origin.TRAINED for site in self.sites)

    def weight_site(self, layer: str) -> Site | None:
        site = self._by_edge.get((layer, 1)) or self._by_edge.get((layer, 0))
        return site if site and site.kind == "weight" else None

    def site_for(self, edge: Edge, tensor: str | None) -> Site | None:
        """The site whose codes `edge` reads, given the name of the tensor that it carries."""
        return self._by_edge.get(edge) or self.output_site(tensor)

    def output_site(self, tensor: str | None) -> Site | None:
        return self._by_output.get(tensor)

    def updated(self, sites: Iterable[Site]) -> Plan:
        """This plan, with `sites` in place of those of the same names."""
        new = {site.name: site for site in sites}
        return replace(self, sites=tuple(new.get(site.name, site) for site in self.sites))

    @cached_property
    def _by_edge(self) -> dict[Edge, Site]:
        return {edge: site for site in self.sites for edge in site.edges}

    @cached_property
    def _by_output(self) -> dict[str | None, Site]:
        return {site.tensor: site for site in self.sites if site.kind == "output"}

    def to_json(self, stored_as: Mapping[str, tuple[str, str]] | None = None) -> str:
        """The plan as JSON. `stored_as` names the initializers that hold each site's parameters."""
        formats = list(dict.fromkeys(site.format for site in self.sites))
        rows = []
        for site in self.sites:
            values: Any = None
            if stored_as is not None:
                values = stored_as.get(site.name)
            elif site.scale is not None:
                values = [array.tolist() for array in site.qparams]
            where = site.kind, site.tensor, formats.index(site.format), site.layer, site.edges
            rows.append([*where, site.group, site.rule, values, site.origin])
        document = {
            "version": FORMAT_VERSION,
            "target": self.target,
            "formats": [asdict(format) for format in formats],
            "sites": rows,
            "layers": [list(vars(layer).values()) for layer in self.layers],
        }
        return json.dumps(document, separators=(",", ":"))

    def relabelled(self, text: str) -> str:
        """The plan JSON `text`, with its layers replaced by this plan's."""
        layers = [list(vars(layer).values()) for layer in self.layers]
        return json.dumps(json.loads(text) | {"layers": layers}, separators=(",", ":"))

    @classmethod
    def from_json(
        cls,
        text: str | bytes,
        initializers: Mapping[str, Any] | None = None,
        name: str = "The plan",
    ) -> Plan:
        """Read `to_json`'s output. `initializers` holds the arrays that it refers to by name."""
        try:
            document = json.loads(text)
            check_version(document["version"], FORMAT_VERSION, name, ModelError)
            formats = [Format(**format) for format in document["formats"]]
            sites = []
            for kind, tensor, index, layer, edges, group, rule, values, *rest in document["sites"]:
                site = Site(
                    kind, tensor, formats[index], layer, tuple(map(tuple, edges)), group, rule
                )
                if document["version"] == 1:
                    site = _upgrade_v1_site(site, document["target"])
                else:
                    site = replace(site, origin=Origin(rest[0]))
                if values and initializers is not None:
                    if missing := [x for x in values if x and x not in initializers]:
                        raise StalePlanError(f"{name} needs the initializer {missing[0]!r}.")
                    values = [initializers[stored] if stored else 0 for stored in values]
                sites.append(site.with_qparams(*values) if values else site)
            layers = tuple(Layer(*row) for row in document["layers"])
            return cls(document["target"], tuple(sites), layers)
        except EightfoldError:
            raise
        except (LookupError, RecursionError, TypeError, ValueError) as cause:
            raise ModelError(f"{name} is not a whole Eightfold plan ({cause!r}).") from cause

    def save(self, path: PathLike) -> None:
        with atomic_write(path, ".json") as temporary:
            temporary.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        read_head(Path(path), ModelError)
        return cls.from_json(Path(path).read_bytes(), name=str(path))


def readable_plan(text: str | None, arrays: Mapping[str, Any], origin: str) -> Plan | None:
    """The plan in a file's metadata, if Eightfold wrote the file and it still fits."""
    try:
        return None if text is None else Plan.from_json(text, arrays, f"The stored plan{origin}")
    except StalePlanError:
        _log.warning("Another tool has rewritten this file, so its plan no longer describes it.")
        return None


def _upgrade_v1_site(site: Site, target: str) -> Site:
    """Upgrade a version 1 site, inferring its origin and storage type from its rule and target."""
    origin = Origin(site.rule) if site.rule in ("global", "trained", "constant") else Origin.RULE
    is_small = site.kind == "weight" and site.format.bits <= 4
    is_packed = is_small and (site.format.block_size or target.startswith("onnxruntime"))
    return replace(site, origin=origin, format=site.format.packed() if is_packed else site.format)
