"""Processor time and peak memory of `fapr check` and `fapr predict` as a loop grows, in each format.

python -m benchmarks.long_loops SCRATCH
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import fapr_fast as fapr
from benchmarks.many_cases import measured
from fapr_fast import runs
from fapr_fast.data.phantoms import phantom

COUNTS, SIZE = (50, 1_000), (240, 320)
CODECS = {".mp4": ("libx264", "yuv420p"), ".avi": ("mjpeg", "yuvj420p")}


def write(path: Path, still: np.ndarray, count: int) -> None:
    """For another process, since a command's peak memory would start from that of the process that started it."""
    import av
    import SimpleITK as sitk

    frames = np.stack([np.roll(still, frame % 4, 1) for frame in range(count)])
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in CODECS:
        sitk.WriteImage(sitk.GetImageFromArray(frames), path, True, 1)
        return
    with av.open(path, "w") as container:
        codec, pixels = CODECS[path.suffix]
        stream = container.add_stream(codec, 25, height=SIZE[0], width=SIZE[1], pix_fmt=pixels)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    runs.save(fapr.FAPR(fapr.bases.PredictionsBase(64, widths=(8, 8, 8)), "compact"), scratch / "run")
    image, mask = (np.uint8(255 * maps[0].numpy()) for maps in phantom(0, SIZE))
    print("| format | frames | `fapr check` | `fapr predict` |\n|---|--:|---|---|")
    for suffix in (".nii.gz", ".nrrd", *CODECS):
        for count in COUNTS:
            folder = scratch / f"{count}{suffix}"
            with ProcessPoolExecutor(1) as pool:
                list(
                    pool.map(write, (folder / f"images/x{suffix}", folder / "masks/x.nrrd"), (image, mask), [count] * 2)
                )
            with tempfile.TemporaryDirectory() as out:
                options = "--predictions", folder / "masks", "--out", out, "--one-file"
                predict = measured("predict", scratch / "run", folder / "images", *options)
            print(f"| `{suffix}` | {count:,} | {measured('check', folder)} | {predict} |", flush=True)
