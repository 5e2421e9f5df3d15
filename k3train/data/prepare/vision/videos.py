"""Decodes a video file a frame at a time, at K3's frame rate, and rotated and stretched as a player would show it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from PIL import Image

from k3train.data.prepare.records import MAX_PIXELS, BrokenRecord, VideoFile

FRAMES_PER_SECOND = 8
# FFmpeg may open only containers that hold their own frames. A playlist would make it open the files and URLs in it.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,flv,gif"}
# A file whose packets end this long before its stated end is cut short.
_MISSING_SECONDS = 0.5


@dataclass(frozen=True)
class TimedFrame:
    """A decoded frame and its time."""

    seconds: Fraction  # Since the first frame.
    image: Image.Image


def sampled_frames(video: VideoFile) -> Iterator[TimedFrame]:
    """Yields the first frame of each eighth of a second. No frame is repeated, so a slower video gives all its own."""
    try:
        with video.open() as stream, av.open(stream, "r", container_options=_OPTIONS) as container:
            yield from _sampled(container, video.name)
    except FileNotFoundError as error:
        raise BrokenRecord(f"the video {video.name} does not exist ({error.filename or error})") from None
    except (av.FFmpegError, OSError) as error:
        reason = error.strerror or error
        raise BrokenRecord(f"{video.name} is not a whole video in a format such as mp4 or webm: {reason}") from None


def _sampled(container: Any, name: str) -> Iterator[TimedFrame]:
    # Cover art is a video stream too.
    streams = [s for s in container.streams.video if av.stream.Disposition.attached_pic not in s.disposition]
    if not streams or streams[0].codec_context is None:
        raise BrokenRecord(f"{name} has no video stream that can be decoded")
    stream = streams[0]
    if stream.width * stream.height > MAX_PIXELS:
        raise BrokenRecord(f"{name} has more than the limit of {MAX_PIXELS:,} pixels in a frame")
    rate = stream.guessed_rate or FRAMES_PER_SECOND
    start = None
    due = Fraction(0)  # When the next frame is wanted, in seconds since the first.
    for index, frame in enumerate(_decode_frames(container, stream, name)):
        time = Fraction(index) / rate if frame.pts is None else frame.pts * stream.time_base
        if start is None:
            start = time
            width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
            height = frame.height
            rotation = frame.rotation
        if time - start >= due:
            due = Fraction(math.floor((time - start) * FRAMES_PER_SECOND) + 1, FRAMES_PER_SECOND)
            # A stream may change its size midway. All frames get that of the first.
            image = frame.to_image(width=width, height=height, interpolation="BICUBIC")
            yield TimedFrame(time - start, image.rotate(rotation, expand=True) if rotation else image)
    if start is None:
        raise BrokenRecord(f"{name} has no frames")


def _decode_frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """Yields the stream's frames, and raises if the file is cut short.

    In most containers FFmpeg takes a cut for the regular end, so the last packet's time is checked too.
    """
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        elif packet.dts is not None:
            end = max(end, float((packet.dts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if packet.is_corrupt:
                raise BrokenRecord(f"{name} is damaged or cut short at {end:.1f} s")
            yield from packet.decode()
    stated = (container.duration or 0) / av.time_base
    # In a video with a very low frame rate, the tolerance is one and a half frames.
    if end < stated - max(_MISSING_SECONDS, 1.5 / (stream.average_rate or FRAMES_PER_SECOND)):
        raise BrokenRecord(f"{name} is cut short: it ends at {end:.1f} s of {stated:.1f}")


def timestamp(seconds: Fraction) -> str:
    """Formats a time as hh:mm:ss.fff, as Kimi K2.5 has it before each group of frames."""
    whole, milliseconds = divmod(int(seconds * 1000), 1000)
    minutes, second = divmod(whole, 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour:02}:{minute:02}:{second:02}.{milliseconds:03}"
