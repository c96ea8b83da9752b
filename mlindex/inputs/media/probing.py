"""`probe`: sizes and lengths from media's headers, through Pillow and PyAV.

A size is the one that a picture or a video has once its rotation is applied.
"""

import contextlib
import importlib
import itertools
import re
import struct
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa

from mlindex.errors import MissingExtraError, MlindexError
from mlindex.inputs.base.input import IMAGES, MEDIA, SOUNDS
from mlindex.wording import option

Probed = dict[str, int | float]

FIELDS = {
    **dict.fromkeys(("width", "height", "frames", "sample_rate", "channels"), pa.int64()),
    **dict.fromkeys(("duration", "fps"), pa.float64()),
}

# The formats that Pillow reads through a plugin: their first bytes, its module and its package.
_PLUGINS = (
    (
        rb"....ftyp(?:he[iv][cxms]|m[is]f1(?!.*avi[fs]))",
        "pillow_heif.HeifImagePlugin",
        "pillow-heif",
    ),
    (rb"\xff\x0a|....JXL ", "pillow_jxl", "pillow-jxl-plugin"),
)
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and the values that swap the sides.


def probe(file: IO[bytes], kind: str) -> Probed:
    """What a file with the extension `kind` says of itself. Raises ValueError if it says nothing.

    If `kind` is not one of media, the content decides.
    """
    if kind not in MEDIA:
        with contextlib.suppress(ValueError):
            return probe(file, "png")
    file.seek(0)
    try:
        return _picture(file) if kind in IMAGES else _recording(file, sound=kind in SOUNDS)
    except MlindexError:
        raise
    except Exception as error:  # Decoders raise many kinds.
        what = "size" if kind in IMAGES else "length" if kind in MEDIA else "size or length"
        raise ValueError(
            f"its {what} cannot be read from its header ({type(error).__name__})"
        ) from None


def open_recording(file: IO[bytes]) -> Any:
    """PyAV's container of a sound or a video."""
    av = _library("av", "av", "video", "audio and video")
    # Before version 19, a tag that is not UTF-8 is an error by default.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    # A playlist could otherwise make FFmpeg open other files and addresses.
    return av.open(file, "r", container_options={"protocol_whitelist": "none"}, **lenient)


def _library(module: str, package: str, extra: str, media: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError.of(f"{option('probe')} of {media}", package, extra) from None


def _picture(file: IO[bytes]) -> Probed:
    pillow = _library("PIL.Image", "pillow", "images", "images")
    image = _header(pillow, file)
    width, height = image.size
    # TIFF's reader has applied the rotation already, and PNG's own `getexif` would decode it all.
    if image.format != "TIFF":
        with contextlib.suppress(SyntaxError, ValueError, struct.error):  # Damaged EXIF.
            if pillow.Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS:
                width, height = height, width
    return {"width": width, "height": height}


def _header(pillow: Any, file: IO[bytes]) -> Any:
    """As `Image.open`, which refuses a large picture although nothing is to be decoded."""
    head = file.read(48)
    for magic, module, package in _PLUGINS:
        if re.match(magic, head, re.S):
            try:
                importlib.import_module(module)
            except ImportError:
                raise MissingExtraError(
                    f"Pillow needs a plugin for these pictures. Run `pip install {package}`."
                ) from None
    pillow.preinit()  # The usual formats are then tried first.
    pillow.init()
    for reader, accepts in map(pillow.OPEN.get, pillow.ID):
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
            verdict = accepts is None or accepts(head[:16])
            if verdict and not isinstance(verdict, str):  # Text says why it cannot be read.
                file.seek(0)
                return reader(file, "")
    raise pillow.UnidentifiedImageError


def _recording(file: IO[bytes], *, sound: bool) -> Probed:
    with open_recording(file) as container:
        videos = [s for s in container.streams.video if not sound and not _is_cover(s)]
        return _video(container, videos[0]) if videos else _sound(container)


def _is_cover(stream: Any) -> bool:
    return not stream.average_rate and stream.codec_context.name in ("mjpeg", "png")


def _sound(container: Any) -> Probed:
    stream, format = container.streams.audio[0], container.format.name
    # FFmpeg guesses these lengths from the first bit rate. An MP3's index gives it a start.
    is_guess = format in ("aac", "amr") or (format == "mp3" and not stream.start_time)
    ticks = stream.duration
    if is_guess or not ticks:
        _, ticks = _counted(container.demux(stream))
    duration, codec = float(ticks * stream.time_base), stream.codec_context
    rate, channels = codec.sample_rate, codec.layout.nb_channels
    frames = round(duration * rate)
    return {"duration": duration, "frames": frames, "sample_rate": rate, "channels": channels}


def _video(container: Any, stream: Any) -> Probed:
    packets, early, decoded = container.demux(stream), [], list[Any]()
    while not decoded:  # PyAV tells the rotation only of a frame.
        early.append(next(packets))
        decoded = early[-1].decode()
    width, height = decoded[0].width, decoded[0].height
    if round(decoded[0].rotation / 90) % 2:
        width, height = height, width
    frames, ticks, rate = stream.frames, stream.duration, stream.average_rate
    # An MP4's count has the frames that an edit list discards, and lacks those of later fragments.
    # Matroska states neither a count nor a length.
    if not (frames and ticks and rate) or round(ticks * stream.time_base * rate) != frames:
        frames, ticks = _counted(itertools.chain(early, packets))
    duration = float(ticks * stream.time_base)
    fps = float(rate or frames / duration)
    return {"width": width, "height": height, "frames": frames, "fps": fps, "duration": duration}


def _counted(packets: Iterable[Any]) -> tuple[int, int]:
    """A stream's packets and length, from reading all of it without decoding."""
    count, first, last = 0, None, 0
    for packet in packets:
        if packet.size and not packet.is_discard:
            count += 1
            start = last if packet.pts is None else packet.pts
            first = start if first is None else min(first, start)
            last = max(last, start + (packet.duration or 0))
    if first is None:
        raise ValueError("The stream is empty.")
    return count, last - first
