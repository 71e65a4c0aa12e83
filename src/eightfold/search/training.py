"""Finds where training starts: the effort's passes and repair, on the sites that it can reach."""

import weakref
from functools import partial
from typing import Any

from eightfold.algorithms.ranges import KeepMinMax
from eightfold.calibration.holdout import Split
from eightfold.data import Source
from eightfold.evaluate.checker import Checker
from eightfold.graph.session import Session
from eightfold.pipeline import Pipeline
from eightfold.quant_config import QuantConfig
from eightfold.search.proof import Proof
from eightfold.search.repair import repairs
from eightfold.training.connector import Connector
from eightfold.training.trainee import Trainee

# The samples are kept beside the model and not in it, so that no checkpoint or copy holds samples.
_KEPT_SAMPLES: dict[int, Split] = {}


def start_training(trainee: Trainee, config: QuantConfig) -> Any:
    """The QAT model. With data, it starts as the best file that `config` gives without training."""
    graph, calibration = trainee.graph, trainee.calibration
    plain = KeepMinMax(lambda draft: Connector(trainee, draft).unsmoothable())
    pipeline = Pipeline(graph, calibration, reach=trainee.reach, first_passes=(plain,))
    connector, changes = Connector(trainee, pipeline.placed(config)), tuple[str, ...]()
    if calibration.dataset is None:
        return trainee.attach(connector, connector.connect(None))
    # Few bits start poor by design. Training is their remedy, and float layers would only be slow.
    has_few_bits = any(x and x.bits < 8 for x in (config.activation, config.weight))
    if repairs(config) and trainee.is_whole and not has_few_bits:
        checker = Checker(graph, calibration, partial(Session, graph.model, lean=True))
        best, _ = Proof(pipeline, checker, config).best()
        if best.config is not config:
            config, changes = best.config, best.changes
            connector = Connector(trainee, pipeline.placed(config))
    model = trainee.attach(connector, connector.connect(pipeline.finished(config), changes))
    # A graph with layers missing takes their results as inputs, which the file will not.
    if trainee.is_whole and (split := trainee.calibration.split):
        _KEPT_SAMPLES[id(model)] = split
        weakref.finalize(model, _KEPT_SAMPLES.pop, id(model), None)
    return model


def kept_data(model: Any) -> Source | None:
    """Some of the samples that prepared this very object, in this process."""
    if (split := _KEPT_SAMPLES.get(id(model))) is None:
        return None
    return Source(lambda _: (x.real_feeds for fold in split.folds for x in fold.batches()))
