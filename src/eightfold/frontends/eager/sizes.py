"""Finds the input sizes at which an export differs from its module, by running both.

An export records one path through Python. Most conditions that it notes are harmless, as that a
tensor is contiguous. So each is broken on purpose, and only those that then give a wrong answer
limit the file. Exporters also take it for granted that no dynamic size is 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from eightfold.errors import ModelError
from eightfold.frontends.eager.conditions import Axis, Condition, Sizes
from eightfold.frontends.eager.samples import Feeds, resized
from eightfold.frontends.eager.signature import Signature

Judge = Callable[[Feeds], bool | None]
"""Tells whether the export matches the module on some feeds; `None` if either fails."""

# These bound the time and the memory of a trial: attention is quadratic in a length.
_LONGEST, _LARGEST_BATCH, _MOST_VALUES = 4200, 130, 1 << 22
_FACTORS = (2, 5)  # Also try multiples of a branch's threshold, near which both sides may agree.
_POWERS = [2**n + more for n in range(9, 24) for more in (0, 1)]
_REMEDY = "Write that step without a branch, such as by padding or slicing at every size."


def limits_of(
    conditions: Sequence[Condition], signature: Signature, judge: Judge, tries_one: bool = True
) -> tuple[Condition, ...]:
    """The size conditions that the export must enforce. Raises if the user's data breaks one."""
    trials, limits = _SizeTrials(signature, judge), list[Condition]()
    conditions = sorted(conditions, key=lambda each: not each.is_branch)
    if tries_one:
        for axis in (*trials.lengths, *trials.batch[:1]):
            text = f"{axis.input}.shape[{axis.number}] > 1"
            conditions.append(Condition(("Less", 1, axis), text))
    for condition in conditions:
        if trials.is_needed(condition, limits):
            limits.append(condition)
            _refuse_unusable_limit(condition, trials)
    return tuple(limits)


def _refuse_unusable_limit(condition: Condition, trials: _SizeTrials) -> None:
    what = f"The export is only right for {condition.text}"
    what += f", because of the step{condition.place}" if condition.place else ""
    for sizes in trials.seen:
        if not condition.holds(sizes):
            shown = {f"{x.input}.shape[{x.number}]": sizes[x] for x in condition.axes()}
            raise ModelError(
                f"{what}, and your data also has {shown}. {_REMEDY} Or make a file for each side."
            )
    if any(trials.breaking(condition, trials.batch, [])):
        raise ModelError(f"{what}, but a file takes any batch size. {_REMEDY}")


class _SizeTrials:
    """Compares an export with its module at untraced input sizes. `seen` has the data's sizes."""

    def __init__(self, signature: Signature, judge: Judge) -> None:
        self._sample, self._judge = signature.samples[0], judge
        specs = signature.inputs
        axes = [Axis(x.name, at) for x in specs for at, n in enumerate(x.shape or ()) if n is None]
        self._traced = {x: self._sample[x.input].shape[x.number] for x in axes}
        rows = next((len(x) for x in self._sample.values() if x.ndim), 0)
        self.batch = [x for x in axes if x.number == 0 and self._traced[x] == rows]
        self.lengths = [x for x in axes if x not in self.batch]
        self.seen = [
            self._traced | {x: shapes[x.input][x.number] for x in self.lengths}
            for shapes in signature.shapes
        ]
        self._verdicts: dict[tuple[int, ...], bool | None] = {tuple(self._traced.values()): True}

    def is_needed(self, condition: Condition, limits: list[Condition]) -> bool:
        """Whether breaking the condition gives wrong outputs. An untestable branch counts."""
        in_data = [x for x in self.seen if not condition.holds(x)]
        ways: list[list[Mapping[Axis, int]]] = [[*in_data[:2], *in_data[2:][-2:]]]
        ways += [list(self.breaking(condition, x, limits)) for x in self._axis_groups(condition)]
        for way in filter(None, ways):
            verdicts = [self._export_matches_at(sizes) for sizes in way if self._is_small(sizes)]
            if False in verdicts:
                return True
            if condition.is_branch and not verdicts and way[0] not in self._with_other_batch(way):
                return True
        return False

    def _with_other_batch(self, way: Sequence[Sizes]) -> list[Sizes]:
        """The sizes with a changed batch size: branches on it only chunk the batch."""
        return [x for x in way if any(x[axis] != self._traced[axis] for axis in self.batch)]

    def _axis_groups(self, condition: Condition) -> Iterator[list[Axis]]:
        """Yield the groups of axes to vary together, such as those of ids and their mask."""
        for axis in condition.axes():
            if axis in self.batch:
                yield self.batch
                continue
            yield [x for x in self.lengths if all(each[x] == each[axis] for each in self.seen)]
            if condition.is_branch:
                yield [axis]
        if condition.is_branch:
            yield self.lengths

    def breaking(
        self, condition: Condition, group: list[Axis], limits: list[Condition]
    ) -> Iterator[Sizes]:
        """Yield sizes that break `condition` but satisfy `limits`, nearest first."""
        if not set(group) & set(condition.axes()):
            return
        start = self._traced[group[0]]
        smaller = range(start - 1, 0, -1)
        larger = [*range(start + 1, start + 600), *(n for n in _POWERS if n >= start + 600)]

        def first_of(lengths: Sequence[int]) -> int | None:
            return next((n for n in lengths if is_breaking(n)), None)

        def is_breaking(length: int) -> bool:
            sizes = self._traced | dict.fromkeys(group, length)
            return not condition.holds(sizes) and all(each.holds(sizes) for each in limits)

        found = [first_of(smaller), edge := first_of(larger)]
        if condition.is_branch:
            found.append(first_of(smaller[::-1]))
        if edge:
            for factor in _FACTORS if condition.is_branch else _FACTORS[:1]:
                found.append(first_of(range(factor * edge + 1, factor * edge + 65)))
        for length in dict.fromkeys(filter(None, found)):
            yield self._traced | dict.fromkeys(group, length)

    def _shape(self, name: str, sizes: Sizes) -> list[int]:
        return [sizes.get(Axis(name, at), n) for at, n in enumerate(self._sample[name].shape)]

    def _is_small(self, sizes: Sizes) -> bool:
        if sizes in self.seen or all(n <= self._traced[x] for x, n in sizes.items()):
            return True
        is_short = all(
            n <= (_LARGEST_BATCH if x in self.batch else _LONGEST) for x, n in sizes.items()
        )
        counts = (math.prod(self._shape(name, sizes)) for name in self._sample)
        return is_short and all(count <= _MOST_VALUES for count in counts)

    def _export_matches_at(self, sizes: Sizes) -> bool | None:
        if (key := tuple(sizes.values())) not in self._verdicts:
            feeds = {name: resized(x, self._shape(name, sizes)) for name, x in self._sample.items()}
            self._verdicts[key] = self._judge(feeds)
        return self._verdicts[key]
