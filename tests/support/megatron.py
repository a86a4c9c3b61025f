"""Writing Megatron's .bin and .idx files, byte by byte."""

import struct
from itertools import accumulate
from pathlib import Path

_FORMATS = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}


def pair_bytes(documents, code=8):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    data = [struct.pack(f"<{len(sequence)}{_FORMATS[code]}", *sequence) for sequence in sequences]
    offsets = [0, *accumulate(map(len, data))][:-1]
    firsts = [0, *accumulate(map(len, documents))]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(firsts))
    index += struct.pack(f"<{len(data)}i{len(data)}q{len(firsts)}q", *map(len, sequences), *offsets, *firsts)
    return index, b"".join(data)


def write_pair(prefix, documents, code=8):
    for suffix, data in zip((".idx", ".bin"), pair_bytes(documents, code), strict=True):
        Path(f"{prefix}{suffix}").write_bytes(data)


def write_bytes_of(prefix, text_file, end=(256,)):
    """A text's lines as ByteTokenizer's ids."""
    write_pair(prefix, [[[*line, *end]] for line in Path(text_file).read_bytes().splitlines()])
