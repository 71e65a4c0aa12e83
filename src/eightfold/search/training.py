"""Finds QAT's initial state, by post-training quantization of the sites that QAT can simulate."""

import weakref
from functools import partial
from typing import Any

from eightfold.algorithms.ranges import KeepMinMax
from eightfold.calibration.holdout import Split
from eightfold.data import Source
from eightfold.evaluate.checker import Checker
from eightfold.graph.session import Session
from eightfold.pipeline import Pipeline
from eightfold.progress import step
from eightfold.quant_config import QuantConfig
from eightfold.search.proof import Proof
from eightfold.search.repair import repairs
from eightfold.training.connector import Connector
from eightfold.training.trainee import Trainee

# The samples are kept beside the model and not in it, so that no checkpoint or copy holds samples.
_KEPT_SAMPLES: dict[int, Split] = {}


@step("Preparing to train")
def start_training(trainee: Trainee, config: QuantConfig) -> Any:
    """Make the QAT model. With data, it is initialised from post-training quantization."""
    graph, calibration = trainee.graph, trainee.calibration
    plain = KeepMinMax(lambda draft: Connector(trainee, draft).unsmoothable())
    pipeline = Pipeline(graph, calibration, reach=trainee.reach, first_passes=(plain,))
    connector, changes = Connector(trainee, pipeline.placed(config)), tuple[str, ...]()
    if calibration.dataset is None:
        return trainee.attach(connector, connector.connect(None))
    # Skip repair below 8 bits: training recovers the accuracy, and float layers would be slow.
    has_few_bits = any(x and x.bits < 8 for x in (config.activation, config.weight))
    if repairs(config) and trainee.is_whole and not has_few_bits:
        checker = Checker(graph, calibration, partial(Session, graph.model, lean=True))
        best, _ = Proof(pipeline, checker, config).best()
        if best.config is not config:
            config, changes = best.config, best.changes
            connector = Connector(trainee, pipeline.placed(config))
    model = trainee.attach(connector, connector.connect(pipeline.finished(config), changes))
    # A graph that lacks untraced layers has extra inputs, so its samples would not fit the file.
    if trainee.is_whole and (split := trainee.calibration.split):
        _KEPT_SAMPLES[id(model)] = split
        weakref.finalize(model, _KEPT_SAMPLES.pop, id(model), None)
    return model


def kept_data(model: Any) -> Source | None:
    """Some of the samples that `prepare_qat` used for this model object, in this process."""
    if (split := _KEPT_SAMPLES.get(id(model))) is None:
        return None
    return Source(lambda _: (x.real_feeds for fold in split.folds for x in fold.batches()))
