"""`probe`: sizes and lengths from media's headers, through Pillow and PyAV."""

import contextlib
import importlib
from typing import IO, Any

from mlindex.errors import MissingExtraError, MlindexError
from mlindex.inputs.base.kinds import IMAGES, MEDIA, SOUNDS
from mlindex.wording import option

Probed = dict[str, int | float]

FIELDS = {
    **dict.fromkeys(("width", "height", "frames", "sample_rate", "channels"), int),
    **dict.fromkeys(("duration", "fps"), float),
}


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


def _library(module: str, package: str, extra: str, media: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError.of(f"{option('probe')} of {media}", package, extra) from None


def _picture(file: IO[bytes]) -> Probed:
    with _library("PIL.Image", "pillow", "images", "images").open(file) as image:
        return {"width": image.width, "height": image.height}


def _recording(file: IO[bytes], *, sound: bool) -> Probed:
    av = _library("av", "av", "video", "audio and video")
    # A playlist could otherwise make FFmpeg open other files and addresses.
    closed = {"protocol_whitelist": "none"}
    with av.open(file, "r", container_options=closed, metadata_errors="replace") as container:
        videos = [s for s in container.streams.video if not sound and not _is_cover(s)]
        stream = (videos or container.streams.audio)[0]
        frames, ticks = stream.frames, stream.duration
        if not ticks or (videos and not frames):  # Matroska's streams state neither.
            frames, ticks = _counted(container, stream)
        duration = float(ticks * stream.time_base)
        if not videos:
            rate, channels = stream.sample_rate, stream.channels
            found = {"frames": round(duration * rate), "sample_rate": rate, "channels": channels}
            return {"duration": duration, **found}
        fps = float(stream.average_rate or frames / duration)
        found = {"width": stream.width, "height": stream.height, "frames": frames, "fps": fps}
        return {**found, "duration": duration}


def _is_cover(stream: Any) -> bool:
    return not stream.average_rate and stream.codec_context.name in ("mjpeg", "png")


def _counted(container: Any, stream: Any) -> tuple[int, int]:
    """A stream's packets and length, from reading all of it without decoding."""
    packets, first, last = 0, None, 0
    for packet in container.demux(stream):
        if packet.size:
            packets += 1
            start = last if packet.pts is None else packet.pts
            first = start if first is None else min(first, start)
            last = max(last, start + (packet.duration or 0))
    if first is None:
        raise ValueError("The stream is empty.")
    return packets, last - first
