"""vl-convert compresses its pictures for speed. Compressed well, they are a quarter of the size."""

import struct
import zlib

_SIGNATURE_BYTES = 8


def recompressed(png: bytes) -> bytes:
    """The same pixels."""
    chunks: dict[bytes, bytes] = {}
    place = _SIGNATURE_BYTES
    while place < len(png):
        length, kind = struct.unpack_from(">I4s", png, place)
        chunks[kind] = chunks.get(kind, b"") + png[place + 8 : place + 8 + length]
        place += length + 12
    chunks[b"IDAT"] = zlib.compress(zlib.decompress(chunks[b"IDAT"]))
    return png[:_SIGNATURE_BYTES] + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )
