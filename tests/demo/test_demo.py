import json
from pathlib import Path

import numpy as np
import pytest

from eightfold.cli import main
from eightfold.demo import assets
from tests.support import float_kernels, kernels, run


def test_the_assets_are_small_credited_and_keep_the_test_images_apart():
    assert sum(file.stat().st_size for file in assets.FOLDER.iterdir()) < 5e6
    assert "Zalando" in (assets.FOLDER / "NOTICE").read_text()
    train, test = assets.fashion_mnist()
    for (images, labels), count in ((train, 3000), (test, 2000)):
        assert (images.shape, images.dtype, images.max()) == ((count, 28, 28, 1), np.float32, 1)
        assert (labels.shape, set(labels)) == ((count,), set(range(10)))
    assert not {x.tobytes() for x in train[0]} & {x.tobytes() for x in test[0]}


@pytest.mark.slow
def test_a_shortened_demo_reports_the_files_that_it_wrote(tmp_path, capfd):
    folder = tmp_path / "ma démo" / "out"
    assert main(["demo", "--quick", "--json", "--out", str(folder)]) == 0
    result = json.loads(capfd.readouterr().out)
    models = {model["name"]: model for model in result["models"]}
    assert list(models) == ["float", "post-training", "fine-tuned"]
    assert [model["integer_kernels"] for model in models.values()] == [0, 8, 8]
    assert min(model["accuracy"] for model in models.values()) > 0.88

    images, labels = (array[: result["test_images"]] for array in assets.fashion_mnist()[1])
    for name, file in (("float", folder / "float.onnx"), ("fine-tuned", folder / "int8.onnx")):
        accuracy = np.mean(run(file, images).argmax(axis=1) == labels)
        assert models[name]["accuracy"] == pytest.approx(accuracy)
        assert models[name]["bytes"] == file.stat().st_size
    assert models["fine-tuned"]["bytes"] < 0.3 * models["float"]["bytes"]
    assert kernels(folder / "int8.onnx")["QLinearConv"] == 7
    assert float_kernels(folder / "int8.onnx") == 0
    assert "stage2_conv1" in (folder / "report.html").read_text(encoding="utf-8")
    assert sorted(map(Path, result["files"])) == sorted(folder.iterdir())


def test_a_file_in_the_way_is_left_alone(tmp_path, capfd):
    (file := tmp_path / "taken").write_text("mine")
    assert main(["demo", "--out", str(file)]) == 2
    assert f"Cannot make the folder {file}" in capfd.readouterr().err
    assert file.read_text() == "mine"
