"""The key of a sample's noise, from which `kernels/gumbel.py` makes the numbers for each position.

Changing anything here changes every user's samples.
"""

import hashlib


def noise_key(seed: int, identity: bytes, sample_index: int) -> int:
    digest = hashlib.blake2b(f"{seed}:{sample_index}:".encode() + identity, digest_size=8).digest()
    return int.from_bytes(digest, "little")
