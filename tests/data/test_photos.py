import numpy as np
import pytest
from PIL import ExifTags, Image

import eightfold as ef
from eightfold.data import Dataset, InputSpec
from tests.support import float_kernels, residual_network

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = PIXELS[..., 0]


def put(path, pixels=PIXELS, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path.parent


def batches(folder, shape=(None, 4, 6, 3), dtype="f", **options):
    data = ef.PhotoFolder(folder, **options) if options else folder
    return list(Dataset(data, [InputSpec("x", np.dtype(dtype), shape)]))


def first(*arguments, **options):
    return batches(*arguments, **options)[0].feeds["x"][0]


@pytest.mark.parametrize(
    ("stored", "shape", "expected"),
    [
        (PIXELS, (None, 4, 6, 3), PIXELS),
        (PIXELS, (1, 3, 4, 6), PIXELS.transpose(2, 0, 1)),
        (PIXELS, (None, 3, None, None), PIXELS.transpose(2, 0, 1)),
        (PIXELS, (None, 4, 4, 3), PIXELS[:, 1:5]),
        (GREY, (None, 4, 6, 3), np.dstack([GREY] * 3)),
        (GREY, (None, 1, 4, 6), GREY[None]),
        (GREY, (None, 4, 6), GREY),
        (GREY.astype(np.uint16) * 257, (None, 4, 6, 1), GREY[..., None]),
        (np.dstack([PIXELS, GREY]), (None, 4, 6, 3), PIXELS),
    ],
)
def test_the_layout_size_and_channels_come_from_the_model(stored, shape, expected, tmp_path):
    np.testing.assert_array_equal(first(put(tmp_path / "é 1.PNG", stored), shape), expected)


def test_a_model_that_takes_bytes_gets_bytes(tmp_path):
    np.testing.assert_array_equal(first(put(tmp_path / "a.png"), dtype="B"), PIXELS, strict=True)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    np.testing.assert_array_equal(
        first(put(tmp_path / "a.png", np.rot90(PIXELS), exif=exif)), PIXELS
    )


@pytest.mark.parametrize(
    ("mean", "std", "unit"),
    [
        (127, 128, 1),
        (0, 255, 1),
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 255),
        (0.5, 1, 255),
    ],
)
def test_mean_and_std_are_in_pixels_or_in_fractions(mean, std, unit, tmp_path):
    found = first(put(tmp_path / "a.png"), mean=mean, std=std)
    np.testing.assert_allclose(found, (PIXELS / unit - mean) / std, atol=1e-6)


def test_resize_scales_the_shorter_side_and_crops_or_stretches(tmp_path):
    folder = put(tmp_path / "a.png")
    doubled = np.asarray(Image.fromarray(PIXELS).resize((12, 8), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(first(folder, resize=8), doubled[2:6, 3:9])
    np.testing.assert_array_equal(first(folder, (1, None, None, 3), resize=8), doubled[:, 2:10])
    np.testing.assert_array_equal(first(folder, (1, None, None, 3), resize=(8, 12)), doubled)


@pytest.mark.parametrize(("names", "labels"), [(["dog", "cat"], [0, 1]), (["7", "12"], [12, 7])])
def test_class_folders_give_labels_and_stray_files_are_passed_over(names, labels, tmp_path):
    for name in names:
        put(tmp_path / name / "a.JPG")
        for stray in (".DS_Store", "._a.JPG", "Thumbs.db", "notes.txt"):
            (tmp_path / name / stray).write_text("not a photo")
    put(tmp_path / ".ipynb_checkpoints" / "a.png")
    np.save(tmp_path / "mean.npy", PIXELS)
    assert [batch.labels.item() for batch in batches(tmp_path)] == labels


def test_an_empty_class_folder_keeps_its_number(tmp_path):
    put(tmp_path / "ant" / "a.png"), put(tmp_path / "cat" / "a.png"), (tmp_path / "bee").mkdir()
    with pytest.warns(ef.EightfoldWarning, match="bee.*counts as a class"):
        assert [batch.labels.item() for batch in batches(tmp_path)] == [0, 2]


def test_classes_inside_splits_share_their_numbers(tmp_path):
    for folder in ("train/ant", "train/cat", "val/cat"):
        (tmp_path / folder).mkdir(parents=True)
        put(tmp_path / folder / "a.png")
    assert [batch.labels.item() for batch in batches(tmp_path)] == [0, 1, 1]


def test_splits_are_not_classes(tmp_path):
    put(tmp_path / "train" / "a.png"), put(tmp_path / "val" / "a.png")
    assert [batch.labels for batch in batches(tmp_path)] == [None, None]


def test_a_photo_outside_the_classes_is_named(tmp_path):
    put(tmp_path / "ant" / "a.png"), put(tmp_path / "cat" / "a.png"), put(tmp_path / "stray.png")
    with pytest.warns(ef.EightfoldWarning, match="no labels.*stray.png"):
        assert [batch.labels for batch in batches(tmp_path)] == [None] * 3


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "uint16", 65535), ("a.pgm", "uint16", 65535), ("a.tif", "float32", 1)],
)
def test_deep_photos_keep_their_depth(name, dtype, white, tmp_path):
    stored = (np.linspace(0, 1, 24).reshape(4, 6) * white).astype(dtype)
    found = first(put(tmp_path / name, stored))
    np.testing.assert_allclose(found, np.dstack([stored / white * 255] * 3), atol=1e-3)


def test_linked_folders_are_followed_once(tmp_path):
    photos = put(tmp_path / "photos" / "a.png")
    (photos / "more").symlink_to(put(tmp_path / "elsewhere" / "b.png"))
    (photos / "again").symlink_to(photos)
    assert len(batches(photos)) == 2


def test_a_folder_of_photos_calibrates_a_model(tmp_path):
    photos = ef.PhotoFolder(put(tmp_path / "a.jpeg"), mean=127, std=128)
    assert float_kernels(ef.quantize(residual_network(), photos)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "std above zero"),
        ({"mean": (1, 2)}, "need 1 or 3 numbers"),
        ({"resize": (1, 2, 3)}, "resize takes"),
        ({"resize": 2}, "^resize is 2, but the model takes 4 x 6"),
        ({"shape": (None, 8)}, "does not take one batch of images"),
        ({"shape": (3, 8, 8)}, "does not take one batch of images"),
        ({"shape": (None, 8, 8, 8)}, "no axis of 1, 3 or 4"),
    ],
)
def test_settings_that_do_not_fit_are_refused(options, message, tmp_path):
    with pytest.raises(ef.EightfoldError, match=message):
        batches(put(tmp_path / "a.png"), **options)


def test_a_damaged_photo_is_named(tmp_path):
    put(photo := tmp_path / "b.jpg")
    photo.write_bytes(photo.read_bytes()[:-60])
    with pytest.raises(ef.EightfoldError, match=r"Cannot read the photo .*b\.jpg"):
        batches(tmp_path)
