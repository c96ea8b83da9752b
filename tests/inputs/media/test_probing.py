import io
import struct
import sys

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mlindex import build_index
from mlindex.errors import ArgumentError, ManifestError, MissingExtraError
from mlindex.inputs.media.probing import probe
from tests.inputs.media.files import picture, sound, tar, video


@pytest.mark.parametrize(
    ("kind", "format", "codec"),
    [("mp4", "mp4", "mpeg4"), ("mkv", "matroska", "mpeg4"), ("avi", "avi", "mpeg4")],
)
def test_a_video_gives_its_size_and_the_frames_that_it_decodes_to(kind, format, codec):
    data = video(format, codec)
    with av.open(io.BytesIO(data)) as container:
        frames = len(list(container.decode(video=0)))
    assert probe(io.BytesIO(data), kind) == pytest.approx(
        {"width": 64, "height": 48, "frames": frames, "fps": 24, "duration": 0.5}, abs=0.002
    )


@pytest.mark.parametrize(
    ("kind", "format", "codec"),
    [("wav", "wav", "pcm_s16le"), ("flac", "flac", "flac"), ("mkv", "matroska", "pcm_s16le")],
)
def test_a_sound_gives_its_length(kind, format, codec):
    found = probe(io.BytesIO(sound(format, codec)), kind)
    assert found == {"duration": 0.5, "frames": 4000, "sample_rate": 8000, "channels": 1}


def test_a_playlist_makes_it_open_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(sound())
    with pytest.raises(ValueError, match="length cannot be read"):
        probe(io.BytesIO(b"ffconcat version 1.0\nfile a.wav\nduration 1\n"), "wav")


@pytest.mark.parametrize("packed", [False, True])
def test_videos_are_bucketed_by_what_probing_finds(read, packed):
    clips = {f"{frames}.mp4": video("mp4", "mpeg4", frames) for frames in (6, 30)}
    for name, data in ({"a.tar": tar(clips)} if packed else clips).items():
        read.write(f"clips/{name}", data)
    index = build_index(read.folder / "clips", read.folder / "i", probe=True, bucket="duration:1")
    assert [(record["frames"], record["width"]) for record in index] == [(6, 64), (30, 64)]
    assert len({record["__bucket__"] for record in index}) == 2


@pytest.mark.parametrize("stage", [{"where": "width > 3"}, {"bucket": "width:3"}])
def test_a_stage_that_waits_for_a_probe_of_a_manifests_paths_gets_advice_that_works(read, stage):
    paths = [read.write(f"photos/{width}.png", picture(width)) for width in (2, 5)]
    manifest = read.write("m.csv", "\n".join(["path", *map(str, paths)]).encode())
    with pytest.raises(ArgumentError, match=r"'width'.* `probe` added no fields.* `join`"):
        build_index(manifest, read.folder / "i", probe=True, **stage)
    build_index(read.folder / "photos", read.folder / "sizes", probe=True)
    index = build_index(manifest, read.folder / "i", join=read.folder / "sizes", on="path", **stage)
    assert [record["width"] for record in index] == ([5] if "where" in stage else [2, 5])


def test_a_probe_that_read_media_is_not_blamed_for_a_missing_field(read):
    read.write("photos/a.png", picture())
    with pytest.raises(ArgumentError, match="Unknown field 'score'") as raised:
        build_index(read.folder / "photos", read.folder / "i", probe=True, where="score > 3")
    assert "added no fields" not in str(raised.value)


@pytest.mark.parametrize(("name", "what"), [("b.mp4", "length"), ("b.png", "size")])
def test_what_cannot_be_probed_is_a_bad_row(read, name, what):
    read.write("a.png", picture())
    bad = read.write(name, video("mp4", "mpeg4")[:200])
    with pytest.raises(ManifestError, match=f"{name}: its {what} cannot be read"):
        read(read.folder, probe=True)
    result = read(read.folder, probe=True, on_error="skip")
    assert (len(result.records), result.rejects[0]["file"]) == (1, str(bad))


def test_without_pyav_the_extra_is_named(read, monkeypatch):
    read.write("a.wav", sound())
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match="'video' extra"):
        read(read.folder, probe=True, on_error="skip")


def sides(data, kind):
    found = probe(io.BytesIO(data), kind)
    return found["width"], found["height"]


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_picture_has_the_size_that_its_rotation_gives_it(format, orientation):
    data, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (8, 4)).save(data, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(data))
    assert sides(data.getvalue(), format) == upright.size == ((4, 8) if orientation > 4 else (8, 4))


@pytest.mark.parametrize(("cosine", "sine", "size"), [(0, 1, (48, 64)), (-1, 0, (64, 48))])
def test_so_has_a_video(cosine, sine, size):
    def matrix(a, b):
        return struct.pack(">9i", a << 16, b << 16, 0, -b << 16, a << 16, 0, 0, 0, 1 << 30)

    before, _, after = video("mp4", "mpeg4").rpartition(matrix(1, 0))  # The track's.
    assert sides(before + matrix(cosine, sine) + after, "mp4") == size


@pytest.mark.parametrize(("shift", "options"), [(45, {}), (0, {"movflags": "frag_keyframe"})])
def test_an_mp4_that_was_cut_or_fragmented_gives_the_frames_that_it_decodes_to(shift, options):
    data = io.BytesIO()
    with (
        av.open(io.BytesIO(video("mp4", "mpeg4", 120))) as source,
        av.open(data, "w", "mp4", options=options) as target,
    ):
        stream = target.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.pts = packet.dts = packet.pts - shift * packet.duration  # It makes an edit list.
            packet.stream = stream
            target.mux(packet)
    with av.open(io.BytesIO(data.getvalue())) as container:
        stated, decoded = container.streams[0].frames, len(list(container.decode()))
    assert stated != decoded == probe(data, "mp4")["frames"] == 120 - shift


def test_the_length_of_raw_aac_is_not_guessed_from_its_silent_start():
    data = io.BytesIO()
    samples = np.random.default_rng(0).uniform(-1, 1, (1, 160_000)).astype(np.float32)
    samples[:, :80_000] = 0
    with av.open(data, "w", "adts") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    assert probe(data, "aac")["duration"] == pytest.approx(20, abs=0.3)


def test_a_tag_that_is_not_utf8_does_not_spoil_a_sound():
    data = sound()
    assert b"Lavf" in data
    assert probe(io.BytesIO(data.replace(b"Lavf", b"caf\xe9")), "wav")["frames"] == 4000


def test_a_picture_too_large_to_decode_still_has_a_size():
    data = picture(3, 2, "jpeg").replace(
        b"\x08\0\2\0\3", b"\x08" + struct.pack(">HH", 12240, 16320)
    )
    assert sides(data, "jpg") == (16320, 12240)


@pytest.mark.parametrize(
    ("head", "module", "package"),
    [
        (b"\0\0\0\x18ftypheic", "pillow_heif.HeifImagePlugin", "pillow-heif"),
        (b"\xff\x0a", "pillow_jxl", "pillow-jxl-plugin"),
    ],
)
def test_a_missing_plugin_is_named_and_the_file_not_blamed(head, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=f"pip install {package}"):
        probe(io.BytesIO(head + bytes(100)), "jpg")


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_a_rotation_that_only_xmp_states_is_applied_as_in_decoding(format):
    data = io.BytesIO()
    Image.new("L", (4, 2)).save(data, format, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    width, height = ImageOps.exif_transpose(Image.open(data)).size  # Pillow 11.0 ignores it.
    assert probe(data, format) == {"width": width, "height": height}
