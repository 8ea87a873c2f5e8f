"""Finding DINOv2's weights: on the disk where possible, and otherwise on the Hugging Face hub."""

from pathlib import Path

DINOV2 = "timm/vit_small_patch14_reg4_dinov2.lvd142m"
# The ready-made reader is stored as a change to exactly these weights.
REVISIONS = {DINOV2: "c04b5193082a8d5b0c4856c7937384a48136c5de"}
WEIGHTS = "model.safetensors"


def weights_file(source: str | Path, advice: str) -> Path:
    """`source` is a model on the hub, or a copy of its folder or file. `advice` ends the error if it cannot be had."""
    path = Path(source).expanduser()
    if path.exists() or path.is_absolute() or isinstance(source, Path):
        file = path / WEIGHTS if path.is_dir() else path
        if not file.is_file():
            raise FileNotFoundError(f"DINOv2's weights are not at {file}: {advice}")
        return file
    from huggingface_hub import hf_hub_download, logging, try_to_load_from_cache

    revision, verbosity = REVISIONS.get(source), logging.get_verbosity()
    logging.set_verbosity_error()  # it would report each retry
    try:
        cached = try_to_load_from_cache(source, WEIGHTS, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(source, WEIGHTS, revision=revision))
    except Exception as error:  # the hub's HTTP library, and so the kinds of error, differ between its versions
        cause = error.__cause__ or error
        reason = f"{type(cause).__name__}: {' '.join(str(cause).split())[:120]}"
        raise FileNotFoundError(
            f"DINOv2's weights, {source}, are not on this disk and cannot be downloaded ({reason}): {advice}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
