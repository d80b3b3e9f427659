import json
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from support.foreign_bags import run
from support.recordings import image

EVERY = "--every", 20


@pytest.fixture(scope="module")
def pairs(street):
    """By frame, the truth and a prediction with shifted outlines, stray classes and non-classes."""
    rng, found = np.random.default_rng(0), {}
    for number, stamp_ns in enumerate(street.stamps("lidar")[::20]):
        truth = image(street.at("semantic/image", stamp_ns)).squeeze()
        noise = rng.choice(np.array([3, 13, 40, 255], np.uint8), truth.shape)
        guess = np.where(rng.random(truth.shape) < 0.1, noise, np.roll(truth, 3, axis=1))
        found[f"{number:06d}"] = truth, guess
    return found


def scored(source, predictions, output, *options):
    run("evaluate", source, predictions, "-o", output, *options)
    return json.loads((output / "scores.json").read_text())


def test_scores_equal_a_brute_force_count_from_a_bag_and_from_its_folder(street, pairs, tmp_path):
    run("unpack", street.folder, "-o", tmp_path / "frames", *EVERY)
    (tmp_path / "guess").mkdir()
    counts = Counter()
    for name, (truth, guess) in pairs.items():
        cv2.imwrite(str(tmp_path / "guess" / f"{name}.png"), guess)
        counts.update(zip(truth.ravel().tolist(), guess.ravel().tolist(), strict=True))
    scores = scored(street.folder, tmp_path / "guess", tmp_path / "a", *EVERY)
    assert scores == scored(tmp_path / "frames", tmp_path / "guess", tmp_path / "b")
    names, expected = json.loads((street.folder / "metadata.json").read_text())["labels"], {}
    for class_id in range(19):
        union = sum(n for pair, n in counts.items() if class_id in pair and pair[0] != 255)
        expected[names[str(class_id)]] = counts[class_id, class_id] / union if union else None
    assert scores["iou"] == expected and expected["wall"] == 0 and expected["train"] is None
    assert scores["miou"] == pytest.approx(np.mean([v for v in expected.values() if v is not None]))
    assert scores["confusion"]["road"]["40"] == counts[0, 40] > 0
    errors = cv2.imread(str(tmp_path / "a/errors/000001.png"), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(errors == 255, np.not_equal(*pairs["000001"]))


def test_unlabelled_pixels_and_frames_with_no_prediction_do_not_count(tmp_path):
    (tmp_path / "in/image/labels").mkdir(parents=True), (tmp_path / "guess").mkdir()
    truth = np.repeat([[1, 1, 2, 255]], 20, axis=1).astype(np.uint8)
    for name in "ab":
        cv2.imwrite(str(tmp_path / f"in/image/labels/{name}.png"), truth)
    np.save(tmp_path / "guess/a.npy", np.repeat([[1, 2, 2, 2]], 20, axis=1))
    scores = scored(tmp_path / "in", tmp_path / "guess", tmp_path / "out")
    assert scores["iou"] == {"1": 0.5, "2": 0.5} and scores["frames_without_prediction"] == 1


def as_palette(path, ids):
    picture = Image.fromarray(ids)
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    picture.save(path / "000000.png")


SAVED = {
    "palette": as_palette,
    "colour": lambda path, ids: Image.fromarray(ids).convert("RGBA").save(path / "000000.PNG"),
    "16 bits": lambda path, ids: cv2.imwrite(str(path / "000000.png"), ids.astype("u2")),
    "a batch": lambda path, ids: np.save(path / "000000.npy", ids[None].astype("i8")),
}


def coloured(ids):
    """As Cityscapes shows them: road, building and sky have their colours, and the rest others."""
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    colours[[0, 2, 10]] = (128, 64, 128), (70, 70, 70), (70, 130, 180)
    return Image.fromarray(colours[ids])


def as_reordered_grey(path, ids):
    values, indices = np.unique(ids, return_inverse=True)
    picture = Image.fromarray(indices.reshape(ids.shape).astype("u1"))
    picture.putpalette(np.repeat(values, 3).tolist())
    picture.save(path / "000000.png")


def with_one_jpeg(path, ids):
    for name in ("000000.png", "000001.jpg"):
        cv2.imwrite(str(path / name), ids)


REFUSED = {
    "png is JPEG": lambda path, ids: Image.fromarray(ids).save(path / "000000.png", "JPEG"),
    "tif is JPEG": lambda path, ids: Image.fromarray(ids).save(
        path / "000000.tif", compression="jpeg"
    ),
    "000001.jpg is JPEG": with_one_jpeg,
    "palette is not": lambda path, ids: coloured(ids).quantize().save(path / "000000.png"),
    "a colour picture": as_reordered_grey,
    "shades of grey": lambda path, ids: coloured(ids).convert("L").save(path / "000000.png"),
    "Most values": lambda path, ids: coloured(ids).convert("P").save(path / "000000.png"),
    "JPEG": lambda path, ids: cv2.imwrite(str(path / "000000.jpg"), ids),
    "not colours": lambda path, ids: cv2.imwrite(
        str(path / "000000.png"), cv2.applyColorMap(ids, 2)
    ),
    "probabilities": lambda path, ids: np.save(path / "000000.npy", ids / 19),
    "80 x 45": lambda path, ids: cv2.imwrite(str(path / "000000.png"), ids[::2, ::2]),
    "No frame of": lambda path, ids: cv2.imwrite(str(path / "000003.png"), ids),
    "Cannot read": lambda path, ids: (path / "000000.png").touch(),
}


@pytest.mark.parametrize("way", [*SAVED, *REFUSED])
def test_a_prediction_as_people_save_it_is_exact_or_refused(street, pairs, tmp_path, way):
    (SAVED | REFUSED)[way](tmp_path, pairs["000000"][0])
    arguments = "evaluate", street.folder, tmp_path, "-o", tmp_path / "out", *EVERY
    if way in SAVED:
        assert "mIoU 1.0000" in run(*arguments)
    else:
        assert way in run(*arguments, code=2) and not (tmp_path / "out").exists()
