"""Reads and writes configs as TOML, tolerating other letter cases and a byte order mark."""

import inspect
import sys
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from eightfold import quanters
from eightfold.config.rules import PRIORITY, SingleLayerConfig
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, check_version, listing, nearest
from eightfold.files import PathLike, read_head
from eightfold.quanters import QuanterFactory
from eightfold.quanters.base import bare_name, registered, registered_name

S = TypeVar("S", bound=Settings)

FORMAT_VERSION = 3
LARGEST_FILE = 4 << 20

_ROLES = ("activation", "weight")
_PLAIN_SETTINGS = {
    "target": str,
    "effort": str,
    "integer_io": bool,
    "float16": bool,
    "min_weight_elements": int,
    "calibration_share": float,
    "repair": bool,
    "contrib_ops": bool,
    "channels_last": bool,
}
_TYPE_WORDS = {
    str: "a quoted word",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
}
# Hints for a TOML syntax error, by a substring of the file. The first match is used.
_SYNTAX_HINTS = {
    "```": "Remove the lines of backticks around it.",
    "\N{NO-BREAK SPACE}": "It holds no-break spaces, as pasted text can: use plain ones.",
}
_USUAL_SYNTAX_HINT = "Words need straight quotes, decimals a point, and true and false lower case."


def dumps(config: Settings, portable: bool = False, mappings: Sequence[list[str]] = ()) -> str:
    """The config as TOML. `mappings` has the `module:name` of each QAT mapping's two classes.

    With `portable`, it loads without the user's own classes: their quanters become `Auto`.
    """
    # Write the lowest format version that has these settings, so older releases can read it.
    version = 3 if config.channels_last else 2 if config.contrib_ops or not config.repair else 1
    head: dict[str, Any] = {"version": version}
    defaults = type(config)()
    for name in _PLAIN_SETTINGS:
        if name in ("target", "effort") or getattr(config, name) != getattr(defaults, name):
            head[name] = getattr(config, name)
    if config.leaves:
        head["customized_leaves"] = [leaf.label for leaf in config.leaves]
    if mappings:
        head["qat_layer_mappings"] = mappings
    sections = [tomli_w.dumps(head) + _dump_quanters(config, portable)]
    for rule in config.rules:
        if not rule.selector.label and rule.selector.item is not None:
            raise ConfigError(
                f"The rule for {rule} cannot be saved yet, since a module has no name of its own. "
                "Call config.details(model) first, or name its path with add_name_config."
            )
        keys: dict[str, Any] = {rule.kind: rule.selector.label}
        if rule.setting.inputs is not None:
            keys["inputs"] = rule.setting.inputs
        sections.append(
            "[[rules]]\n" + tomli_w.dumps(keys) + _dump_quanters(rule.setting, portable)
        )
    return "\n".join(sections)


def load(path: PathLike, config_class: type[S]) -> S:
    path = Path(path)
    read_head(path, ConfigError)  # Refuses a missing file, an empty one or a Git LFS pointer.
    if path.stat().st_size > LARGEST_FILE:
        raise ConfigError(f"{path} is over {LARGEST_FILE >> 20} MiB, too large to be a config.")
    try:
        return loads(path.read_text("utf-8-sig"), config_class)
    except UnicodeError as cause:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from cause
    except ConfigError as cause:
        is_syntax = isinstance(cause.__cause__, tomllib.TOMLDecodeError)
        if is_syntax and path.suffix.lower() in (".json", ".yaml", ".yml"):
            raise ConfigError(
                f"{path} is not valid TOML, and a config cannot be JSON or YAML. Write each "
                'setting on a line of its own, as in target = "litert".'
            ) from cause
        raise ConfigError(f"{path}: {cause}") from cause


def loads(text: str, config_class: type[S]) -> S:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        hint = next((x for sign, x in _SYNTAX_HINTS.items() if sign in text), _USUAL_SYNTAX_HINT)
        raise ConfigError(f"this is not valid TOML: {cause}. {hint}") from cause
    version = next((v for k, v in document.items() if k.lower() == "version"), FORMAT_VERSION)
    check_version(version, FORMAT_VERSION, "the config", ConfigError)
    lists = ("rules", "customized_leaves", "qat_layer_mappings")
    table = _table(document, ("version", *_ROLES, *_PLAIN_SETTINGS, *lists), "the config")
    for key, kind in (_PLAIN_SETTINGS | dict.fromkeys(lists, list)).items():
        if key in table and type(table[key]) not in ((int, float) if kind is float else (kind,)):
            hint = " Start each rule with [[rules]]." if key == "rules" else ""
            raise ConfigError(f"{key} must be {_TYPE_WORDS[kind]}, not {table[key]!r}.{hint}")
    settings: dict[str, Any] = {name: table[name] for name in _PLAIN_SETTINGS if name in table}
    settings.update({role: _quanter(table[role], role) for role in _ROLES if role in table})
    config = config_class(**settings)
    for number, rule in enumerate(table.get("rules", ()), 1):
        _add_rule_from_table(config, rule, f"rule {number}")
    for leaf in table.get("customized_leaves", ()):
        config.add_customized_leaf(leaf)
    for pair in table.get("qat_layer_mappings", ()):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ConfigError(f"qat_layer_mappings holds [source, target] pairs, not {pair!r}.")
        config.add_qat_layer_mapping(*map(_find_imported_class, pair))
    return config


def _add_rule_from_table(config: Settings, rule: Any, where: str) -> None:
    table = _table(rule, (*PRIORITY, *_ROLES, "inputs"), where)
    kinds = [kind for kind in PRIORITY if kind in table]
    if len(kinds) != 1:
        raise ConfigError(f"{where} needs exactly one of the keys {listing(PRIORITY)}.")
    settings = {role: _quanter(table.get(role, "float"), f"{role} of {where}") for role in _ROLES}
    getattr(config, f"add_{kinds[0]}_config")(
        table[kinds[0]], **settings, inputs=table.get("inputs")
    )


def _table(table: Any, keys: Collection[str], where: str) -> dict[str, Any]:
    """The table with its keys in their standard spelling."""
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must be a table, not {table!r}.")
    spelled = {}
    for key, value in table.items():
        known = key if key in keys else key.lower().replace("-", "_")
        if known not in keys:
            raise ConfigError(f"{where} has the unknown key {key!r}. {nearest(key, keys)}")
        if known in spelled:
            raise ConfigError(f"{where} has the key {known!r} twice. Keep one.")
        spelled[known] = value
    return spelled


def _quanter(entry: Any, where: str) -> QuanterFactory | None:
    table = dict(entry) if isinstance(entry, dict) else {"quanter": entry}
    key = next((key for key in table if key.lower() == "quanter"), "quanter")
    name = str(table.pop(key, "auto"))
    word = bare_name(name)
    if word in ("float", "none") and not table:
        return None
    known = registered()
    chosen = next((cls for label, cls in known.items() if bare_name(label) == word), None)
    if chosen is None and "(" in name:
        raise ConfigError(
            f"{where} is {name!r}, but settings go in a table: "
            '{ quanter = "MinMax", per_channel = true }.'
        )
    if chosen is None:
        raise ConfigError(
            f"{where} has the unknown quanter {name!r}. {nearest(name, [*known, 'float'])} "
            "A quanter of your own must be imported before the config is loaded."
        )
    keys = [*inspect.signature(chosen).parameters, *inspect.signature(QuanterFactory).parameters]
    try:
        return chosen(**_table(table, [*keys, "quanter"], where))
    except TypeError as cause:
        raise ConfigError(f"{where} has bad settings for {chosen.__name__}: {cause}.") from cause


def _dump_quanters(setting: Settings | SingleLayerConfig, portable: bool) -> str:
    lines = []
    for role in _ROLES:
        quanter = getattr(setting, role)
        is_built_in = getattr(quanters, type(quanter).__name__, None) is type(quanter)
        if portable and quanter and not is_built_in:
            quanter = quanters.Auto(
                bits=quanter.bits, symmetric=quanter.symmetric, per_channel=quanter.per_channel
            )
        keys = {"quanter": "float" if quanter is None else registered_name(type(quanter))}
        try:
            pairs = tomli_w.dumps(keys | (quanter.settings() if quanter else {})).splitlines()
        except TypeError as cause:
            raise ConfigError(f"{quanter!r} has a setting that TOML cannot hold.") from cause
        value = f'"{keys["quanter"]}"' if len(pairs) == 1 else "{ " + ", ".join(pairs) + " }"
        lines.append(f"{role} = {value}\n")
    return "".join(lines)


def _find_imported_class(address: Any) -> Any:
    """The class at `module:name`, from modules already imported, so a config never runs code."""
    module, _, name = str(address).partition(":")
    found = getattr(sys.modules.get(module), name, None)
    if found is None:
        raise ConfigError(f"the class {address!r} is not loaded. Import {module!r} first.")
    return found
