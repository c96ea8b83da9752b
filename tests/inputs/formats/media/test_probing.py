import io
import sys

import av
import pytest

from mlindex import build_index
from mlindex.errors import ArgumentError, ManifestError, MissingExtraError
from mlindex.inputs.formats.media.probing import probe
from tests.inputs.formats.media.files import picture, sound, tar, video, warned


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


def test_an_unreadable_video_is_a_bad_row_unless_it_strays_among_pictures(read):
    read.write("a.mp4", video("mp4", "mpeg4")[:200])
    with pytest.raises(ManifestError, match=r"a\.mp4: its length cannot be read"):
        read(read.folder, probe=True)
    read.write("b.png", picture())
    result = read(read.folder, probe=True)
    assert [record["width"] for record in result.records] == [None, 3]
    assert "could not probe 1 file" in warned(result)


def test_without_pyav_the_extra_is_named(read, monkeypatch):
    read.write("a.wav", sound())
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match="'video' extra"):
        read(read.folder, probe=True, on_error="skip")
    read.write("b.png", picture())
    assert "pip install av" in warned(read(read.folder, probe=True))
