"""Recipes with other passes or constants, for the length of one test."""

from dataclasses import replace

from eightfold.recipe import RECIPES


def add_pass(monkeypatch, effort, extra, at=None):
    passes = list(RECIPES[effort].passes)
    passes.insert(len(passes) if at is None else at, extra)
    monkeypatch.setitem(RECIPES, effort, replace(RECIPES[effort], passes=tuple(passes)))


def with_constants(passes, kind, **constants):
    return tuple(replace(x, **constants) if isinstance(x, kind) else x for x in passes)


def set_constants(monkeypatch, kind, **constants):
    """For every pass of that class, in every recipe."""
    for effort, recipe in RECIPES.items():
        passes = with_constants(recipe.passes, kind, **constants)
        monkeypatch.setitem(RECIPES, effort, replace(recipe, passes=passes))


def prefer_integer_attention(monkeypatch):
    """Have attention of any tiled size take the most integer form that is allowed."""
    monkeypatch.setattr(
        "eightfold.algorithms.attention.fastest_attention", lambda size, forms, costs: max(forms)
    )
