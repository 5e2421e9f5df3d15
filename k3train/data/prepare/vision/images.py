"""K3's image preprocessing: decodes an image or a video as a viewer would show it, resizes it, and patchifies it."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from k3train.data.dataset import PATCH, PATCH_SHAPE, MediaItem
from k3train.data.prepare.records import MAX_PIXELS, BrokenRecord, Frame, Media, VideoFile

_MAX_FRAME_PATCHES = 16384
_FRAMES_PER_ITEM = 4
_LONGEST_SIDE = 512 * PATCH
# Transparent pixels show a chessboard with squares of this size and these greys.
_CHESS_SQUARE = 8
_CHESS_LIGHT = 255
_CHESS_DARK = 180
# Formats that Pillow decodes itself. Others, such as PostScript, would start a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
# Pillow's warning about large images is not needed: `_decode` checks MAX_PIXELS before it decodes any pixel.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class FrameGroup:
    """An image, or up to four frames of a video."""

    item: MediaItem
    size: tuple[int, int]  # The width and height before any shrinking.
    timestamp: str = ""  # Of the first frame, in a video file.


@dataclass(frozen=True)
class _FittedFrame:
    """An image or a video frame after `_fit`."""

    pixels: np.ndarray  # uint8 [height, width, 3]
    size: tuple[int, int]  # The width and height before any shrinking.
    timestamp: str


def preprocess(media: Media, max_patches: int) -> Iterator[FrameGroup]:
    """Yields one group for an image, or one for each four frames of a video. It holds one group at a time."""
    budget = min(max_patches, _MAX_FRAME_PATCHES) if media.is_video else max_patches
    frames = _video_frames(media.file) if media.file else _listed_frames(media.frames)
    fitted = (_FittedFrame(_fit(image, budget), image.size, timestamp) for image, timestamp in frames)
    while group := list(itertools.islice(fitted, _FRAMES_PER_ITEM)):
        item = _patchify(np.stack([frame.pixels for frame in group]))
        yield FrameGroup(item, group[0].size, group[0].timestamp)


def _video_frames(file: VideoFile) -> Iterator[tuple[Image.Image, str]]:
    from k3train.data.prepare.vision.videos import sampled_frames, timestamp  # FFmpeg is slow to load.

    return ((frame.image, timestamp(frame.seconds)) for frame in sampled_frames(file))


def _listed_frames(frames: list[Frame]) -> Iterator[tuple[Image.Image, str]]:
    """Decodes an image, or frames that are given as images. Their timestamps are empty."""
    size = None
    for frame in frames:
        image = _decode(frame)
        size = size or image.size
        if image.size != size:
            raise BrokenRecord(f"{frame.name} is {image.width}x{image.height}, unlike the first frame of its video")
        yield image, ""


def _decode(frame: Frame) -> Image.Image:
    """Decodes an image and rotates it by its EXIF tag. Any failure is a `BrokenRecord`."""
    too_large = BrokenRecord(f"{frame.name} has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        Image.init()
        image = Image.open(io.BytesIO(frame.read()), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return _as_shown(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError as error:
        raise BrokenRecord(f"the image {frame.name} does not exist ({error.filename or error})") from None
    except Image.UnidentifiedImageError:
        raise BrokenRecord(f"{frame.name} is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BrokenRecord(f"the image {frame.name} cannot be read: {error}") from None


def _as_shown(image: Image.Image) -> Image.Image:
    """Converts an image to RGB as a viewer would, or to RGBA if anything in it is transparent."""
    # These are Pillow's modes for integer and floating-point greyscale.
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255, where a viewer scales their full range.
        full = 1.0 if image.mode == "F" else 65535
        return Image.fromarray((np.asarray(image) / full * 255).round().clip(0, 255).astype(np.uint8)).convert("RGB")
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        from PIL import ImageCms

        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:
            converted = None  # A viewer ignores a bad profile too.
        image = converted or image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _fit(image: Image.Image, max_patches: int) -> np.ndarray:
    """Returns pixels [height, width, 3], shrunk to `max_patches` and padded with black to whole 2 × 2 patch groups."""
    width, height = image.size
    patches = max(1, width // PATCH) * max(1, height // PATCH)
    scale = min(1.0, math.sqrt(max_patches / patches), _LONGEST_SIDE / width, _LONGEST_SIDE / height)
    width = max(1, int(width * scale))
    height = max(1, int(height * scale))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    if image.mode == "RGBA":
        squares = np.add.outer(np.arange(height) // _CHESS_SQUARE, np.arange(width) // _CHESS_SQUARE)
        board = np.where(squares % 2, _CHESS_DARK, _CHESS_LIGHT).astype(np.float32)[..., None]
        alpha = pixels[..., 3:] / np.float32(255)
        pixels = (alpha * pixels[..., :3] + (1 - alpha) * board).round().astype(np.uint8)
    return np.pad(pixels, ((0, -height % (2 * PATCH)), (0, -width % (2 * PATCH)), (0, 0)))


def _patchify(frames: np.ndarray) -> MediaItem:
    """Cuts frames [t, height, width, 3] into patches [t·h·w, 3, 14, 14]."""
    count = len(frames)
    rows = frames.shape[1] // PATCH
    columns = frames.shape[2] // PATCH
    patches = frames.reshape(count, rows, PATCH, columns, PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
    return MediaItem((count, rows, columns), patches.reshape(-1, *PATCH_SHAPE))
