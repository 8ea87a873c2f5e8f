import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

import fapr_fast as fapr
from fapr_fast.audit.confidence import saved_confidence
from fapr_fast.data import frames as limits
from fapr_fast.data import load_image, load_prediction, load_truth
from fapr_fast.predict import predict

pytestmark = pytest.mark.filterwarnings("ignore:.*did not use these options")

KINDS = [("x.mp4", "libx264"), ("x.MOV", "mpeg4"), ("x.avi", "mjpeg"), ("x.avi", "libx264"), ("x.avi", "rawvideo")]


@pytest.fixture
def film(tmp_path):
    def write(name, frames, codec="libx264", rotation=0):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        with av.open(path, "w", options={"movflags": "faststart"}) as container:
            container.metadata["title"] = "SECRET"
            stream = container.add_stream(codec, 25, {"crf": "8", "qmax": "2"})
            stream.cctx.height, stream.cctx.width = frames[0].shape
            stream.cctx.pix_fmt = {"mjpeg": "yuvj420p", "rawvideo": "bgr24"}.get(codec, "yuv420p")
            if rotation:
                stream.set_display_rotation(rotation)
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.dstack([frame] * 3), "rgb24")))
            container.mux(stream.encode())
        return path

    return write


@pytest.fixture
def loop(scan):
    return np.stack([np.roll(scan(), 5 * frame, 1) for frame in range(9)])


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_every_frame_is_read_in_any_order(film, loop, name, codec):
    cases = fapr.read_cases(film(name, loop, codec))
    assert [case.name for case in cases] == [f"x_frame000{frame}" for frame in range(9)]
    for frame in 3, 8, 8, 0, 1:
        assert np.abs(255 * load_image(cases[frame]).numpy() - loop[frame]).mean() < 3  # the codecs' loss


def test_a_phones_video_is_turned_as_a_player_shows_it(film, loop):
    case = fapr.read_cases(film("x.mp4", loop, rotation=90))[2]
    assert fapr.data.image_size(case) == (64, 48)
    assert np.abs(255 * load_image(case).numpy() - np.rot90(loop[2])).mean() < 3  # the codecs' loss


def test_masks_in_a_video(film, loop, lesion, tmp_path):
    masks = np.stack([np.roll(lesion, 3 * frame, 1) * bool(frame) for frame in range(9)])
    film("x.mp4", loop)
    film("x_tumor.mp4", masks * np.uint8(255))
    assert np.array_equal([load_truth(case)[0] for case in fapr.read_cases(tmp_path)], masks)


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_a_video_that_is_cut_short_never_passes_for_a_shorter_one(film, loop, name, codec):
    path = film(name, loop, codec)
    whole = path.read_bytes()
    with av.open(path) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for length in 0, 40, starts[5], starts[5] - 8, starts[5] + 10, starts[-1] + 5:
        (cut := path.with_stem(f"cut{length}")).write_bytes(whole[:length])
        (case,) = fapr.read_cases(cut)
        with pytest.raises(ValueError, match=rf"cannot read .*cut{length}.*(damaged|cut short)"):
            load_image(case)


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile real.mp4\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.mp4\n"]
)
def test_a_playlist_is_not_followed(film, loop, tmp_path, monkeypatch, text):
    monkeypatch.chdir(film("real.mp4", loop).parent)
    (tmp_path / "list.avi").write_text(text)
    with pytest.raises(ValueError, match="not an MP4 or AVI"):
        load_image(fapr.read_cases("list.avi")[0])


@pytest.mark.parametrize(("limit", "message"), [("MAX_FRAMES", "limit of 8"), ("MAX_PIXELS", "megapixels")])
def test_limits(film, loop, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 8)
    with pytest.raises(ValueError, match=message):
        load_image(fapr.read_cases(film("x.mp4", loop))[0])


def test_a_loops_masks_go_into_one_file_on_request(film, save, loop, run, cli, tmp_path):
    scans = film("in/x.mp4", loop).parent
    save("in/still.png", loop[0])
    for out, options in ("apart", ()), ("together", ["--one-file"]):
        assert cli("predict", run[0], scans, *run[1:], "--out", tmp_path / out, "--probabilities", *options)[0] == 0
    for place in "", "probabilities":
        stack = tmp_path / "together" / place / "x.tif"
        assert b"SECRET" not in stack.read_bytes()
        pictures = [np.array(Image.open(path)) for path in sorted((tmp_path / "apart" / place).glob("x_*.png"))]
        with Image.open(stack) as pages:
            assert np.array_equal([np.array(page) for page in ImageSequence.Iterator(pages)], pictures)
    assert [path.name for path in (tmp_path / "together").glob("*.png")] == ["still.png"]
    apart, together = (fapr.read_cases(scans, predictions=tmp_path / out) for out in ("apart", "together"))
    assert saved_confidence(apart) == saved_confidence(together)
    assert all(load_prediction(one).equal(load_prediction(other)) for one, other in zip(apart, together, strict=True))


def test_some_of_a_loops_frames_stay_pictures(film, loop, dark_model, tmp_path):
    predict(dark_model(), fapr.read_cases(film("x.mp4", loop))[2:4], tmp_path / "out", one_file=True)
    assert sorted(path.name for path in (tmp_path / "out").glob("x*")) == ["x_frame0002.png", "x_frame0003.png"]
