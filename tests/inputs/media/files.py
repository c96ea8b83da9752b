"""Small media files and archives, and what a record's paths give."""

import io
import tarfile
import zipfile

import av
import numpy as np
from PIL import Image

from mlindex.loading.fetching import Fetcher
from mlindex.stream.options import ReadOptions


def picture(width=3, height=2, format="png", shade=0):
    data = io.BytesIO()
    Image.new("L", (width, height), shade).save(data, format)
    return data.getvalue()


def video(format, codec, frames=12):
    """64 by 48, at 24 frames a second."""
    data = io.BytesIO()
    with av.open(data, "w", format) as container:
        stream = container.add_stream(codec, rate=24)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for shade in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), shade, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return data.getvalue()


def sound(format="wav", codec="pcm_s16le", samples=4000):
    """Mono, at 8 kHz."""
    data = io.BytesIO()
    with av.open(data, "w", format) as container:
        stream = container.add_stream(codec, rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, samples), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return data.getvalue()


def _pairs(members):
    pairs = members.items() if isinstance(members, dict) else members
    return [(name, data.encode() if isinstance(data, str) else data) for name, data in pairs]


def tar(members, mode="w", format=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode, format=format) as archive:
        for name, content in _pairs(members):
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zipped(members, compression=zipfile.ZIP_DEFLATED, **options):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in _pairs(members):
            with archive.open(name, "w", **options) as member:
                member.write(content)
    return data.getvalue()


def fetched(records, storage_options=None):
    """The records, with what each range path gives in its place, and without `archive`."""

    def content(value):
        if isinstance(value, list):
            return list(map(content, value))
        if not isinstance(value, str) or "#bytes=" not in value:
            return value
        with Fetcher("path", storage_options, ReadOptions()).reading([{"path": value}]) as [read]:
            return read()

    return [{name: content(r[name]) for name in r if name != "archive"} for r in records]


def warned(result):
    return "\n".join(result.scan.warnings)
