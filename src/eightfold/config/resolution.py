"""Finds the rule that governs each node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from eightfold.config.rules import INNER, PRIORITY, Rule, Scope, SingleLayerConfig
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, listing, nearest
from eightfold.plan import Origin
from eightfold.quanters import QuanterFactory


@dataclass(frozen=True)
class Resolution:
    """A node's setting and where it came from.

    `layer` is the path that the rule matched. `forced` holds the node's inputs that a rule singles
    out, which are quantized even where the target gains nothing by it.
    With `forced_only`, its other inputs stay float.
    """

    setting: SingleLayerConfig
    rule: str = "global"
    layer: str | None = None
    forced: frozenset[int] = frozenset()
    forced_only: bool = False
    singled_out: bool = False

    @property
    def origin(self) -> Origin:
        return Origin.GLOBAL if self.layer is None else Origin.RULE

    def activation(self, index: int) -> QuanterFactory | None:
        """The quanter of the node's input at `index`."""
        return None if self.forced_only and index not in self.forced else self.setting.activation


class Resolver:
    """Matches a config's rules against the scopes of a graph's nodes."""

    def __init__(self, config: Settings, scopes: Mapping[str, Sequence[Scope]]) -> None:
        self.config = config
        self._scopes = scopes
        self._ranked = [r for kind in PRIORITY for r in config.rules[::-1] if r.kind == kind]
        self._own_rules: dict[tuple[object, ...], Rule | None] = {}

    def __call__(self, node: str) -> Resolution:
        return self.resolve(self._scopes.get(node, ()))

    def resolve(self, chain: Sequence[Scope]) -> Resolution:
        """The setting for the innermost of `chain`, which lists scopes from the outside in."""
        for depth, scope in enumerate(chain):
            if any(scope.is_a(leaf) for leaf in self.config.leaves):
                return _resolve_inside_leaf(self._resolve_by_rules(chain[: depth + 1]), scope)
        return self._resolve_by_rules(chain)

    def check_all_rules_match(self, layers: Iterable[Scope]) -> None:
        scopes = list(layers)
        leaves = [Rule("type", leaf, self.config.global_config) for leaf in self.config.leaves]
        for rule in (*self.config.rules, *leaves):
            matched = [scope for scope in scopes if rule.matches(scope)]
            if not matched:
                known = {n for s in scopes for n in (s.types if rule.kind == "type" else s.names)}
                raise ConfigError(
                    f"The rule for {rule} matches nothing in the model. "
                    f"{nearest(rule.selector.label, sorted(known))}"
                )
            rule.selector.label = rule.selector.label or matched[0].path
            paths = dict.fromkeys(scope.path for scope in matched)
            if rule.kind == "layer" and rule.selector.item is None and len(paths) > 1:
                raise ConfigError(
                    f"The rule for {rule} is for one layer, but {listing(paths)} have that name. "
                    "Give the whole path."
                )
            positions = {position for scope in matched for position in scope.entries.values()}
            if missing := sorted(set(rule.setting.inputs or ()) - positions):
                raise ConfigError(
                    f"The rule for {rule} picks the inputs {missing}, but only the inputs "
                    f"{sorted(positions - {INNER})} exist."
                )

    def _resolve_by_rules(self, chain: Sequence[Scope]) -> Resolution:
        is_innermost = True
        for scope in reversed(chain):
            if rule := self._top_rule_for_scope(scope):
                picked = rule.setting.inputs
                # A rule on a block is only a default for its layers, and forces no quantizer.
                singled_out = is_innermost and rule.singles_out(scope)
                demands = singled_out or picked is not None
                forced = _entries(scope, picked) if demands else frozenset()
                label = str(rule) if is_innermost else f"{rule}, inherited from {scope.path!r}"
                return Resolution(
                    rule.setting, label, scope.path, forced, picked is not None, singled_out
                )
            is_innermost = False
        return Resolution(self.config.global_config)

    def _top_rule_for_scope(self, scope: Scope) -> Rule | None:
        key = (scope.names, scope.types, id(scope.layer))
        if key not in self._own_rules:
            self._own_rules[key] = next((r for r in self._ranked if r.matches(scope)), None)
        return self._own_rules[key]


def _entries(scope: Scope, picked: tuple[int, ...] | None) -> frozenset[int]:
    return frozenset(i for i, at in scope.entries.items() if picked is None or at in picked)


def _resolve_inside_leaf(outer: Resolution, leaf: Scope) -> Resolution:
    """The setting of a node in a customized leaf: only edges entering the leaf are quantized."""
    forced = _entries(leaf, outer.setting.inputs)
    setting = SingleLayerConfig(outer.setting.activation, None)
    return Resolution(
        setting, f"customized leaf {leaf.path!r}", leaf.path, forced, forced_only=True
    )
