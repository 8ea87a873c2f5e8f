"""The other ways in which users reach the default repair, each beside a peer doing the same job."""

import copy
import functools
import itertools
import time

import numpy as np
import torch
from PIL import Image, ImageSequence

import fapr_fast as fapr
from fapr_fast.cost import measure_footprint
from fapr_fast.predict import predict

FULL_SIZE = (562, 471)  # BUSI's usual width and height


def on_own_code(model):
    """The same repair, on the network as a user attaches it."""
    own = fapr.FAPR(fapr.attach(model.base.network, model.base.preprocess, size=model.base.size))
    own.load_own_state(model.own_state())
    return own.eval()


def write_inputs(images, folder):
    """The scans at full size, as a folder of PNGs and as the frames of one TIFF."""
    pictures = [Image.fromarray(np.uint8(255 * image[0])).resize(FULL_SIZE, Image.BICUBIC) for image in images]
    inputs = {"a folder": folder / "scans", "a loop": folder / "loop"}
    for path in inputs.values():
        path.mkdir()
    for index, picture in enumerate(pictures):
        picture.copy().save(inputs["a folder"] / f"scan{index}.png")  # Pillow keeps the encoder's settings
    pictures[0].save(inputs["a loop"] / "loop.tif", save_all=True, append_images=pictures[1:])
    return inputs


def predictors(model, peers, source):
    """Functions of no arguments that write masks for `source`. Ours also writes its table and review page."""
    outs = (source.with_name(f"{source.name}-{count}") for count in itertools.count())
    writers = {"fapr_fast": functools.partial(predict, model)}
    writers |= {name: functools.partial(_plain_loop, peer, model.base.size) for name, peer in peers.items()}
    return {name: lambda write=write: write(source, next(outs)) for name, write in writers.items()}


def _plain_loop(image_to_mask, size, source, out):
    out.mkdir()
    for path in sorted(source.iterdir()):
        for index, frame in enumerate(ImageSequence.Iterator(Image.open(path))):
            image = np.asarray(frame.resize(size[::-1], Image.BILINEAR), np.float32) / 255
            mask = Image.fromarray(image_to_mask(image[None, None], None, False)[0, 0] * np.uint8(255))
            mask.resize(frame.size, Image.NEAREST).save(out / f"{path.stem}-{index}.png", compress_level=1)


def memory(model, images):
    """Bytes, each in a fresh process that reads every scan."""
    return {
        f"batch {batch}": {
            name: measure_footprint(model, torch.from_numpy(images[:batch]), mode=mode, seconds=0).memory._asdict()
            for name, mode in (("fapr_fast", "default"), ("eager", "plain"))
        }
        for batch in (1, 8)
    }


def packing_seconds(model, images):
    """What the first result takes beyond a later one. A copy of a model starts without packed weights."""
    model, times = copy.deepcopy(model), []
    for _ in range(2):
        start = time.perf_counter()
        model(torch.from_numpy(images[:1]))
        times.append(time.perf_counter() - start)
    return times[0] - times[1]
