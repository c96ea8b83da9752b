"""From a path, or a file's bytes, to a thumbnail or the reason for none."""

import contextlib
import io
import threading
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from mlindex.errors import MissingExtraError, NotFoundError, StorageError
from mlindex.inputs.media.probing import open_recording
from mlindex.storage import Location, Locator, RetryPolicy, urls
from mlindex.storage.ranges import Range
from mlindex.storage.web_records import check_allowed, is_on_the_web
from mlindex.wording import in_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 32_000_000
MOST_PIXELS = 40_000_000
_SIDE = 256
_SOUND_SECONDS = 30
# Somebody is waiting, and a note is better than minutes of retries.
_POLICY = RetryPolicy(retries=2, timeout=8, deadline=15, silence=8)
# Not all that Pillow knows: it would run Ghostscript on EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "TGA")


class Preview(NamedTuple):
    """A `jpeg` or an `mp3` with its `text` as a caption, or else a note with a `heading` too."""

    heading: str
    text: str
    jpeg: bytes | None = None
    is_fault: bool = False
    mp3: bytes | None = None


class _TooLargeError(Exception):
    """Its message says how large."""


class Previewer:
    """For the files that the records of `index` name. Threads may share one, within `quietly`.

    If the index is remote, `storage_options` were given for it. They are then used only for its
    kind of store and, over HTTP, only for its host, so that no other is sent its token. If it is
    on the web, the only local files that are shown are those below `prefixes`.
    """

    def __init__(
        self, index: Location, storage_options: Mapping[str, Any], prefixes: Iterable[str] = ()
    ) -> None:
        try:
            from PIL import Image
        except ImportError:
            raise MissingExtraError.of("--fetch", "pillow", "images") from None
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]
        store = index.connection
        self._web_origin = urls.parse(index.path).origin if store.is_http else None
        own = storage_options if index.on_disk else {store.protocol: store.options}
        self._locator, self._anonymous = Locator(own, _POLICY), Locator(None, _POLICY)
        self._allowed = tuple(prefixes) if is_on_the_web(index) else None
        self._silent: set[str] = set()
        self._decoding = threading.Semaphore(2)  # A large picture takes hundreds of megabytes.

    @staticmethod
    @contextlib.contextmanager
    def quietly() -> Iterator[None]:
        """Without Pillow's warnings about odd files, which name no file."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield

    def preview(self, value: Any) -> Preview:
        if not isinstance(value, str | bytes) or value == "":
            return _fault("Not a file", "The value is neither a path nor a file's bytes.")
        try:
            data = value if isinstance(value, bytes) else self._read(value)
            if len(data) > MOST_BYTES:
                raise _TooLargeError(f"It has more than {in_bytes(MOST_BYTES)}.")
            with self._decoding:
                return self._decoded(data)
        except _TooLargeError as error:
            return Preview("Too large to show", str(error))
        except NotFoundError as error:
            return _fault("Missing", _cause(error, value))
        except Exception as error:  # Stores raise many kinds, and one file is not the page.
            return _fault("Cannot be read", _cause(error, value))

    def _read(self, path: str) -> bytes:
        """The content, or enough of it to tell that it is too large."""
        if self._allowed is not None:
            check_allowed(path, self._allowed)
        part = Range.parse(path)
        if part is None:
            with self._located(path) as file:
                return file.read(MOST_BYTES + 1)
        if part.length > MOST_BYTES:
            raise _TooLargeError(f"It has {in_bytes(part.length)}.")
        with self._located(part.url) as file:
            stored = file.read_range(part.start, part.length, part.intact)
        if part.deflated:
            with contextlib.suppress(zlib.error):  # `content` explains it.
                start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, MOST_BYTES + 1)
                if len(start) > MOST_BYTES:
                    return start
        return part.content(stored)

    @contextlib.contextmanager
    def _located(self, url: str) -> Iterator[Location]:
        """A store that has let a read time out is not asked again."""
        origin, began = urls.parse(url).origin, time.monotonic()
        if origin in self._silent:
            raise StorageError(f"{origin} did not answer an earlier request in time.")
        is_foreign = self._web_origin not in (None, origin)
        try:
            yield (self._anonymous if is_foreign else self._locator).locate(url)
        except StorageError:
            if origin and time.monotonic() - began > _POLICY.deadline:
                self._silent.add(origin)
            raise

    def _decoded(self, data: bytes) -> Preview:
        from PIL import Image, ImageOps, UnidentifiedImageError

        size = in_bytes(len(data))
        if not data:
            return _fault("Empty", "The file has no bytes.")
        try:
            with Image.open(io.BytesIO(data), formats=self._formats) as image:
                text = f"{image.width} x {image.height} {image.format}, {image.mode}, {size}"
                image.draft(None, (_SIDE, _SIDE))  # A JPEG is decoded at a fraction of its size.
                _check_pixels(image.width, image.height, text)
                return Preview("", text, _jpeg(ImageOps.exif_transpose(image)))
        except UnidentifiedImageError:
            pass
        except Image.DecompressionBombError:
            raise _TooLargeError(f"It has more than {MOST_PIXELS:,} pixels.") from None
        except _TooLargeError:
            raise
        except Exception as error:  # Decoders raise many kinds.
            return _fault("Damaged picture", f"{size} that cannot be decoded: {error}")
        try:
            found = _recording(data, size)
        except ImportError:
            return Preview("Not a picture", f"{size}. To see video and sound, `pip install av`.")
        # Its bytes are not quoted, since a path may name any file on this machine.
        what = "HTML or XML" if data.lstrip().startswith(b"<") else "an unknown format"
        return found or _fault("Not a picture", f"{size} of {what}.")


def _recording(data: bytes, size: str) -> Preview | None:
    """A video's first frame or a note on a sound, or None if `data` is neither."""
    import av

    with (
        contextlib.suppress(av.FFmpegError, StopIteration),
        open_recording(io.BytesIO(data)) as file,
    ):
        if file.format.name.endswith("_pipe"):  # A still picture, which Pillow has refused.
            return None
        length = f"{file.duration / av.time_base:,.1f} s, " if file.duration else ""
        for video in (stream for stream in file.streams.video if stream.average_rate):
            width, height = video.codec_context.width, video.codec_context.height
            text = f"First frame of a {width} x {height} video, {length}{size}"
            _check_pixels(width, height, text)
            frame = next(file.decode(video))
            return Preview("", text, _jpeg(frame.to_image().rotate(frame.rotation, expand=True)))
        for sound in file.streams.audio:
            text = f"{length}{sound.codec_context.sample_rate:,} Hz, {size}"
            if (file.duration or 0) > _SOUND_SECONDS * av.time_base:
                text = f"First {_SOUND_SECONDS} s of {text}"
            return Preview("", text, mp3=_mp3(file.decode(sound)))
    return None


def _mp3(frames: Iterable[Any]) -> bytes:
    """The beginning of a sound, small and in a format that every browser plays."""
    import av

    encoded, seconds = io.BytesIO(), 0.0
    with av.open(encoded, "w", "mp3") as file:
        stream: Any = file.add_stream("mp3", rate=22050, layout="mono", bit_rate=48_000)
        for frame in frames:
            frame.pts = None
            file.mux(stream.encode(frame))
            if (seconds := seconds + frame.samples / frame.sample_rate) >= _SOUND_SECONDS:
                break
        file.mux(stream.encode())
    return encoded.getvalue()


def _cause(error: Exception, value: str | bytes) -> str:
    if isinstance(value, str) and "://" in value and not urls.SCHEME.match(value):
        # The error has it as a local path, in which a password is no longer recognised.
        return "The path has text before its URL, so it was taken for a local file."
    return str(error)


def _check_pixels(width: int, height: int, text: str) -> None:
    if width * height > MOST_PIXELS:
        raise _TooLargeError(text)


def _jpeg(image: "Image") -> bytes:
    from PIL import Image

    if image.mode[0] in "IF":  # Depth maps and the like, which would be clipped to white.
        image = image.convert("F")
        low, high = map(float, image.getextrema())  # type: ignore[arg-type]
        scale = 255 / (high - low) if high > low else 0
        image = image.point(lambda value: (value - low) * scale)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_SIDE, _SIDE))
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "#999"), image).convert("RGB")
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80, comment=b"")
    return encoded.getvalue()


def _fault(heading: str, text: str) -> Preview:
    return Preview(heading, text, is_fault=True)
