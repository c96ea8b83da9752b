"""Generate sample_data/: three small manifests in different formats, their media, and shards."""

import csv
import io
import itertools
import json
import math
import struct
import tarfile
import wave
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).resolve().parents[1] / "sample_data"
SIZES = [(512, 512), (640, 480), (480, 640), (768, 432), (320, 240)]
COLOURS = ["red", "green", "blue", "orange", "purple", "teal"]
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}
NOTES = {"C": 262, "D": 294, "E": 330, "F": 349, "G": 392, "A": 440}
SAMPLE_RATE = 8000


def draw(path: str, size: tuple[int, int], shape: str, colour: str, background: str) -> None:
    image = Image.new("P", size, background)
    circle = (size[0] / 2, size[1] / 2, min(size) / 3)
    ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], fill=colour)
    (FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
    image.save(FOLDER / path, optimize=True)


def pictures(folder: str, backgrounds: list[str]) -> Iterator[dict[str, object]]:
    scenes = itertools.product(backgrounds, COLOURS, SHAPES)
    for number, (background, colour, shape) in enumerate(scenes):
        path, (width, height) = f"{folder}/{number:03}.png", SIZES[number % len(SIZES)]
        draw(path, (width, height), shape, colour, background)
        caption = f"one {colour} {shape}, on {background}"
        tags = [colour, shape]
        yield {"path": path, "width": width, "height": height, "caption": caption, "tags": tags}


def tones() -> Iterator[str]:
    for number, (octave, (note, hertz)) in enumerate(itertools.product((1, 2), NOTES.items())):
        path = f"speech/{number:03}.wav"
        angles = (2 * math.pi * hertz * octave * n / SAMPLE_RATE for n in range(SAMPLE_RATE // 10))
        (FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
        with wave.open(str(FOLDER / path), "wb") as sound:
            sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            sound.writeframes(b"".join(struct.pack("<h", int(9000 * math.sin(a))) for a in angles))
        yield f'{path}|"{note}", hummed at {hertz * octave} Hz.\n'


def shard(number: int, records: list[dict[str, object]]) -> None:
    """A tar as img2dataset writes them: a picture, a caption and details for each key."""
    (FOLDER / "shards").mkdir(exist_ok=True)
    with tarfile.open(FOLDER / f"shards/{number:05}.tar", "w") as archive:
        for position, record in enumerate(records):
            key = f"{number:05}{position:04}"
            details = {name: record[name] for name in ("caption", "width", "height")}
            parts = {
                "png": (FOLDER / str(record["path"])).read_bytes(),
                "json": json.dumps({"key": key, **details}).encode(),
                "txt": str(record["caption"]).encode(),
            }
            for extension, data in parts.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


def main() -> None:
    photos = list(pictures("photos", ["white", "silver"]))
    with (FOLDER / "photos.csv").open("w", newline="") as file:
        fields = ["path", "width", "height", "caption"]
        writer = csv.DictWriter(file, fields, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(photos)
    art = list(pictures("art", ["black"]))
    (FOLDER / "art.jsonl").write_text("".join(json.dumps(record) + "\n" for record in art))
    shard(0, art[:12])
    shard(1, art[12:])
    (FOLDER / "speech.txt").write_text("".join(tones()))


if __name__ == "__main__":
    main()
