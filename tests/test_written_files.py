"""Whatever Eightfold writes is written whole or not at all, and is the same in every process."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import eightfold as ef
from tests.support import normal, residual_network

X = normal(4, 3, 16, 16)
WRITERS = {
    "config": lambda: ef.QuantConfig().save,
    "plan": lambda: ef.quantize(residual_network(), X).plan.save,
    "statistics": lambda: (
        ef.Statistics.load(Path(__file__).with_name("stored") / "0.1" / "statistics.npz").save
    ),
    "report": lambda: ef.QuantizationDebugger(residual_network(), X).save_report,
    "csv": lambda: debugged().layer_statistics_dump,
}
DIGESTS = """
from hashlib import sha256
import eightfold as ef
from tests.support.random_networks import CONFIGS, X, random_model

for seed, config in enumerate(CONFIGS):
    model = ef.quantize(random_model(seed), X, config=config).model
    print(sha256(model.SerializeToString()).hexdigest())
"""


def debugged():
    debugger = ef.QuantizationDebugger(residual_network(), X)
    debugger.run()
    return debugger


@pytest.mark.parametrize("kind", WRITERS)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(kind, tmp_path, monkeypatch):
    write, path = WRITERS[kind](), tmp_path / "mon résultat"
    path.write_text("old")
    for failure, raised in (
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), ef.EightfoldError),
    ):

        def fail(_, failure=failure):
            raise failure

        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(os, "fsync", fail)
            write(path)
        assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    write(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() != b"old"


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", DIGESTS],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("1", "2")
    )
    assert first and first == second


@pytest.mark.parametrize("kind", WRITERS)
def test_only_files_that_are_open_for_writing_are_synced(kind, tmp_path, monkeypatch):
    """Windows refuses the others, as any system refuses to write to them."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.write(descriptor, b""))
    WRITERS[kind]()(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size


@pytest.mark.parametrize("kind", WRITERS)
def test_a_path_that_ends_in_a_separator_is_refused(kind, tmp_path):
    with pytest.raises(ef.EightfoldError, match="names a folder"):
        WRITERS[kind]()(f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())


def test_a_full_temporary_folder_is_not_blamed_on_the_model(caplog):
    resource, result = pytest.importorskip("resource"), ef.quantize(residual_network(), X)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        result.verify(X)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "The temporary folder" in caplog.text and "TMPDIR" in caplog.text


@pytest.mark.parametrize("kind", WRITERS)
def test_nothing_else_is_saved_over_a_checkpoint(kind, tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"weights")
    with pytest.raises(ef.OutputError, match=r"\.pt is the suffix of another format"):
        WRITERS[kind]()(path)
    assert path.read_bytes() == b"weights"
