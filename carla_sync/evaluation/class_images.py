"""Scores predicted class images against the recorded ones, with IoU by class and error maps."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from carla_sync.dataset.catalogue import Role, Stream, find_stream
from carla_sync.dataset.class_labels import ClassLabels, class_names_of
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.errors import BadInputError, Option
from carla_sync.files.output import write_new
from carla_sync.files.text import counted
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.results import Result
from carla_sync.rig.labels import UNLABELLED
from carla_sync.runtime import Progress, in_order

FILE_NAME = "scores.json"
RIGHT, IGNORED, WRONG = 0, 96, 255
_IDS = 256
_EXACT = ".png", ".npy", ".tif", ".tiff", ".bmp"
_LOSSY = {".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WebP"}
# The colours that Cityscapes, CARLA and most viewers give to the commonest classes, as RGB.
_USUAL_COLOURS = {
    (128, 64, 128): ("road", "Roads"),
    (244, 35, 232): ("sidewalk", "Sidewalks"),
    (70, 70, 70): ("building", "Buildings"),
    (107, 142, 35): ("vegetation", "Vegetation"),
    (70, 130, 180): ("sky", "Sky"),
    (0, 0, 142): ("car", "Car"),
}


class Scores(Result):
    """Holds the segmentation scores that are written to scores.json."""

    format_version: int = 1
    stream: str
    frames: int
    frames_without_prediction: int
    # By class. None for one that is in neither the truth nor a prediction.
    iou: dict[str, float | None]
    miou: float
    pixel_accuracy: float
    # Pixels by true class, and then by predicted class.
    confusion: dict[str, dict[str, int]]


def evaluate(
    frames: AlignedFrames,
    predictions: Path,
    folder: Path,
    camera: str | None = None,
    on_progress: Progress = lambda _: None,
) -> Scores:
    """Scores the predictions, and writes the scores and error maps to an empty folder. Pixels that
    are unlabelled in the ground truth are ignored."""
    stream = _class_stream(frames, camera)
    truths = {f.name: f.captures[stream.name] for f in frames if stream.name in f.captures}
    files, names = _prediction_files(predictions, stream, truths), _class_names(frames, stream)
    labels = ClassLabels(frames.sidecar)
    if strays := [file.name for name, file in files.items() if name not in truths]:
        raise BadInputError(
            f"No frame of {stream.name} matches {counted(len(strays), 'prediction')}, such as "
            f"{strays[0]}; name the files as unpack does, from {min(truths, default='')} to "
            f"{max(truths, default='')}, and give the same synchronisation options as you gave "
            "unpack."
        )

    def job(name: str) -> Callable[[], Array]:
        truth = _class_ids(labels.of_image(truths[name].load()), f"{stream} in frame {name}")
        return partial(_compare, truth, files[name], names, folder / "errors" / f"{name}.png")

    confusion = np.zeros((_IDS, _IDS), np.int64)
    for done, counts in enumerate(in_order(map(job, files)), 1):
        confusion += counts
        on_progress(done / len(files))
    confusion[UNLABELLED] = 0
    if not confusion.any():
        raise BadInputError(
            f"{stream} has no labelled pixel in these frames; give predictions for other frames."
        )
    scores = _scores(confusion, names, stream, len(files), len(truths))
    write_new(folder / FILE_NAME, scores.json_text().encode())
    return scores


def _class_stream(frames: AlignedFrames, camera: str | None) -> Stream:
    streams = frames.streams.values()
    found = [stream for stream in streams if stream.role is Role.LABELS]
    if not found:
        raise BadInputError("The source has no class images; record a semantic camera.")
    if camera is not None:
        return find_stream(found, camera, Kind.IMAGE)
    if len(found) > 1:
        names = ", ".join(stream.name for stream in found)
        raise BadInputError(f"The source has class images in {names}; name one.", Option("camera"))
    return found[0]


def _class_names(frames: AlignedFrames, stream: Stream) -> Mapping[int, str]:
    kept = isinstance(frames, FolderFrames) and frames.summary and frames.summary.labels
    return class_names_of(frames, stream) or kept or {}


def _prediction_files(
    folder: Path, stream: Stream, frame_names: Collection[str]
) -> dict[str, Path]:
    """Finds each frame's prediction file, in a flat folder or one laid out as by `unpack`."""
    places = (folder / Kind.IMAGE.value / stream.name, folder / stream.name, folder)
    place = next((place for place in places if place.is_dir()), None)
    paths = sorted(place.glob("[!.]*")) if place else []
    files = [path for path in paths if path.suffix.lower() in _EXACT]
    stems = {file.stem for file in files}
    # A JPEG preview is harmless unless it is a frame's only prediction.
    for path in paths:
        is_of_a_frame = path.stem in frame_names or not files
        if path.suffix.lower() in _LOSSY and is_of_a_frame and path.stem not in stems:
            raise _lossy(path, _LOSSY[path.suffix.lower()])
    if not files:
        raise BadInputError(f"{folder} is not a folder of class images such as 000000.png.")
    name, count = Counter(file.stem for file in files).most_common(1)[0]
    if count > 1:
        raise BadInputError(f"{place} has {count} predictions for frame {name}; keep one there.")
    return {file.stem: file for file in files}


def _lossy(file: Path, codec: str) -> BadInputError:
    return BadInputError(f"{file} is {codec}, which changes class ids; save the ids as PNG.")


def _load(file: Path, names: Mapping[int, str]) -> Array:
    try:
        if file.suffix.lower() == ".npy":
            return np.load(file)
        with Image.open(file) as image:  # unlike OpenCV, it gives a palette's indices
            # The content decides, whatever the file is called.
            if image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression")):
                raise _lossy(file, "JPEG")
            if image.format not in ("PNG", "TIFF", "BMP"):
                raise _lossy(file, str(image.format))
            if image.mode == "P" and _has_arbitrary_indices(image, names):
                raise BadInputError(
                    f"{file} is a colour picture whose palette is not in the order of the class "
                    "ids; save the ids themselves."
                )
            return np.asarray(image)
    except (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInputError(f"Cannot read {file} ({error}); save it again.") from None


def _has_arbitrary_indices(image: Image.Image, names: Mapping[int, str]) -> bool:
    """Says whether a palette image's indices are not class ids, as after PNG optimisation."""
    palette = np.reshape(image.getpalette() or [], (-1, 3)).tolist()
    used = {n: tuple(palette[n]) for n in np.unique(np.asarray(image)).tolist() if n < len(palette)}
    for index, colour in used.items():
        meant = [number for number, name in names.items() if name in _USUAL_COLOURS.get(colour, ())]
        if meant and index not in meant:
            return True
    are_ids = all(len(set(colour)) == 1 and colour[0] in names for colour in used.values())
    return are_ids and any(index != colour[0] for index, colour in used.items())


def _compare(truth: Array, file: Path, names: Mapping[int, str], error_map: Path) -> Array:
    pixels = _load(file, names)
    predicted = _class_ids(pixels[0] if pixels.shape == (1, *truth.shape) else pixels, str(file))
    if names and (strays := np.isin(predicted, [*names, UNLABELLED], invert=True)).mean() > 0.5:
        raise BadInputError(
            f"Most values in {file}, such as {predicted[strays][0]}, are not among the recording's "
            "class ids; give those ids, not colours or shades of grey."
        )
    if predicted.shape != truth.shape:
        sizes = (" x ".join(map(str, image.shape[::-1])) for image in (predicted, truth))
        sentence = "{} is {}, but the ground truth is {}; resize it by nearest neighbour."
        raise BadInputError(sentence.format(file, *sizes))
    errors = np.where(truth == UNLABELLED, IGNORED, np.where(truth == predicted, RIGHT, WRONG))
    write_new(error_map, encode_png(errors.astype(np.uint8)))
    pairs = truth.astype(np.intp) * _IDS + predicted
    return np.bincount(pairs.ravel(), minlength=_IDS * _IDS).reshape(_IDS, _IDS)


def _class_ids(pixels: Array, subject: str) -> Array:
    """Returns an image as H x W 8-bit class ids. It accepts grey that was saved as colour."""
    if pixels.ndim == 3 and pixels.shape[2] <= 4:
        shown = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
        pixels = shown[..., 0] if (shown == shown[..., :1]).all() else pixels
    if pixels.ndim == 2 and pixels.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            ids = pixels.astype(np.uint8)
        if (ids == pixels).all():
            return ids
    raise BadInputError(
        f"{subject} does not hold one class id from 0 to 255 for each pixel; give ids, not colours "
        "or probabilities."
    )


def _scores(
    confusion: Array, names: Mapping[int, str], stream: Stream, predicted: int, recorded: int
) -> Scores:
    """Computes the scores from a confusion matrix. An unknown predicted id counts as a miss."""
    hits, true = confusion.diagonal(), confusion.sum(axis=1)
    unions = true + confusion.sum(axis=0) - hits
    classes = sorted({*names, *np.flatnonzero(true if names else unions).tolist()} - {UNLABELLED})
    name_of = [names.get(class_id, str(class_id)) for class_id in range(_IDS)]
    iou = {name_of[i]: hits[i] / unions[i] if unions[i] else None for i in classes}
    return Scores(
        stream=stream.name,
        frames=predicted,
        frames_without_prediction=recorded - predicted,
        iou=iou,
        miou=float(np.mean([value for value in iou.values() if value is not None])),
        pixel_accuracy=hits.sum() / true.sum(),
        confusion={
            name_of[i]: {name_of[j]: int(confusion[i, j]) for j in np.flatnonzero(confusion[i])}
            for i in np.flatnonzero(true)
        },
    )
