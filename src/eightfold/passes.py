"""`Draft` and `Pass`: an algorithm yields changes, and `run_passes` applies them to a draft."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.config.settings import Settings
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.shapes import Shapes
from eightfold.placement.place import Placement
from eightfold.placement.target import Target
from eightfold.plan import Plan, Site
from eightfold.progress import track
from eightfold.rewrites.base import Rewrite, Rewriter
from eightfold.statistics import Statistics

Choices = Iterator[Rewrite | Site]
"""What a pass yields: graph rewrites, and plan sites with a new quanter or with qparams."""


@dataclass(frozen=True)
class Draft:
    """A model partway through quantization: its graph, plan, statistics and applied rewrites.

    Attributes:
        source: The float graph as its front end gave it.
        graph: That graph, folded and with the `rewrites` applied.
        plan: What `placement` gives for `graph`.
        statistics: Those of the tensors of `graph`.
        shapes: Gives the shapes of the source's tensors for a typical sample, if they can be known.
        input_shapes: Gives the shapes of the inputs of each of the data's first samples.
    """

    source: FloatGraph
    graph: FloatGraph
    placement: Placement
    plan: Plan
    statistics: Statistics = field(default_factory=partial(Statistics, ""))
    rewrites: tuple[Rewrite, ...] = ()
    shapes: Callable[[], Shapes | None] = lambda: None
    input_shapes: Callable[[], list[dict[str, tuple[int, ...]]]] = list

    @property
    def config(self) -> Settings:
        return self.placement.config

    @property
    def target(self) -> Target:
        return self.placement.target


@dataclass(frozen=True)
class Pass(ABC):
    """One quantization algorithm. Its dataclass fields are its hyperparameters.

    Attributes:
        before_calibration: Whether it runs first, so that calibration sees its rewrites.
        uses_data: Whether its choices depend on the data. A pass that adds or removes a site which
            training needs must not, since Keras makes its quantizers without data.
        trains: Whether quantization-aware training can simulate its rewrites.
    """

    before_calibration: ClassVar[bool] = False
    uses_data: ClassVar[bool] = True
    trains: ClassVar[bool] = True

    def needs(self, draft: Draft) -> Watchlist:
        """The statistics that calibration must gather for this pass."""
        return Watchlist()

    @abstractmethod
    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        """Yield the rewrites and updated sites to apply, without modifying the draft.

        The draft's graph and statistics show each rewrite as soon as it is yielded. The plan
        follows when the pass ends.
        """


def run_passes(passes: Iterable[Pass], draft: Draft, calibration: Calibration) -> Draft:
    """Run the passes in order, on a copy of the draft."""
    draft = replace(draft, graph=draft.graph.copy(), statistics=draft.statistics.copy())
    for each in track(passes, "Choosing scales"):
        draft = carry_out(each.choose(draft, calibration), draft)
    return draft


def carry_out(choices: Iterable[Rewrite | Site], draft: Draft) -> Draft:
    """Apply the rewrites to the draft's own graph and statistics, and bring its plan up to date."""
    rewriter, rewrites, sites = None, list[Rewrite](), list[Site]()
    for choice in choices:
        if isinstance(choice, Site):
            sites.append(choice)
        else:
            rewriter = rewriter or Rewriter(draft.graph, draft.statistics)
            choice.apply(rewriter)
            rewrites.append(choice)
    if rewriter:
        rewriter.finish()
    placement, plan = draft.placement.keeping(sites), draft.plan.updated(sites)
    if any(rewrite.needs_placement for rewrite in rewrites):
        plan = placement(draft.graph)
    return replace(draft, placement=placement, plan=plan, rewrites=(*draft.rewrites, *rewrites))
