"""An MP3 need not state its length. libsndfile then guesses it from the first frame's bit rate, and stops there."""

MPEG_1 = 3
SAMPLE_RATES = {MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by version


def lacks_length(content: bytes) -> bool:
    start = _first_frame(content)
    if start is None:
        return False
    return not any(tag in content[start : start + 44] for tag in (b"Xing", b"Info"))


def with_length(content: bytes) -> bytes:
    """Adds a Xing frame that states at least the true length. Decoding then ends where the file does."""
    if not lacks_length(content):
        return content
    frames = content[_first_frame(content) :]
    version, rate_bits, is_mono = frames[1] >> 3 & 3, frames[2] & 0x0C, frames[3] >> 6 == 3
    # Without a checksum or padding, at bit rate 9: 128 kbit/s in MPEG-1, and 80 in the others.
    header = bytes([0xFF, frames[1] | 1, 0x90 | rate_bits, frames[3]])
    size = (144 * 128_000 if version == MPEG_1 else 72 * 80_000) // SAMPLE_RATES[version][rate_bits >> 2]
    side_information = (17 if is_mono else 32) if version == MPEG_1 else (9 if is_mono else 17)
    max_frames = frames.count(frames[:2]) + 1  # every frame begins with those bytes
    xing = header + bytes(side_information) + b"Xing" + (1).to_bytes(4) + max_frames.to_bytes(4)
    return xing.ljust(size, b"\0") + frames


def _first_frame(content: bytes) -> int | None:
    """After any ID3 tags. None unless it is of layer III."""
    start = 0
    while content.startswith(b"ID3", start):
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(content[start + 6 : start + 10])))
    if len(header := content[start : start + 4]) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    return start if header[1] >> 3 & 3 in SAMPLE_RATES and header[2] & 0x0C != 0x0C else None
