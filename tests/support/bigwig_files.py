"""A minimal writer of bigWig and bigBed files, for tests and benchmarks.

The layout is that of Kent et al. (2010), Bioinformatics 26:2204: little-endian, zlib-compressed blocks, one B+ tree
leaf of chromosomes and an R-tree index. There are no zoom levels. Intervals are 0-based and half-open.
"""

import struct
import zlib
from collections import defaultdict
from itertools import batched

import numpy as np

BIGWIG_MAGIC, BIGBED_MAGIC = 0x888FFC26, 0x8789F2EB
CHROMOSOME_TREE_MAGIC, INDEX_MAGIC = 0x78CA8C91, 0x2468ACE0
RECORDS_PER_BLOCK, CHILDREN_PER_NODE = 1024, 256
HEADER, SUMMARY = struct.Struct("<IHHQQQHHQQIQ"), struct.Struct("<Q4d")


def write_bigwig(path, chromosome_lengths, intervals):
    """Write `intervals`, an iterable of (chrom, start, end, value) in any order, and return `path`."""
    blocks, base_counts, values = [], [], []
    for chrom_id, records in _split_into_blocks(chromosome_lengths, intervals):
        items = np.array(records, "<u4, <u4, <f4")
        start, end = records[0][0], int(items["f1"].max())
        # Section type 1 is bedGraph, which uses neither step nor span.
        header = struct.pack("<5IBBH", chrom_id, start, end, 0, 0, 1, 0, len(items))
        blocks.append(((chrom_id, start, chrom_id, end), header + items.tobytes()))
        base_counts.append(items["f1"] - items["f0"])
        values.append(items["f2"])
    weights, scores = np.concatenate([[], *base_counts]), np.concatenate([[], *values])
    low, high = (scores.min(), scores.max()) if blocks else (0, 0)
    summary = SUMMARY.pack(int(weights.sum()), low, high, weights @ scores, weights @ scores**2)
    path.write_bytes(_encode_file(BIGWIG_MAGIC, chromosome_lengths, blocks, len(blocks), 0, summary))
    return path


def write_bigbed(path, chromosome_lengths, intervals):
    """Write `intervals`, an iterable of (chrom, start, end, tab-separated other fields), and return `path`.

    The file has no autoSql schema and no total summary.
    """
    blocks, record_count, field_count = [], 0, 3
    for chrom_id, records in _split_into_blocks(chromosome_lengths, intervals):
        data = b"".join(
            struct.pack("<3I", chrom_id, start, end) + rest.encode() + b"\0" for start, end, rest in records
        )
        blocks.append(((chrom_id, records[0][0], chrom_id, max(end for _, end, _ in records)), data))
        record_count += len(records)
        field_count = 4 + rest.count("\t") if (rest := records[0][2]) else 3
    path.write_bytes(_encode_file(BIGBED_MAGIC, chromosome_lengths, blocks, record_count, field_count, b""))
    return path


def _split_into_blocks(chromosome_lengths, intervals):
    """Yield (chromosome id, sorted records) for each block. Ids follow the sorted chromosome names."""
    records_by_chrom = defaultdict(list)
    for chrom, start, end, value in intervals:
        records_by_chrom[chrom].append((start, end, value))
    assert records_by_chrom.keys() <= chromosome_lengths.keys()
    for chrom_id, chrom in enumerate(sorted(chromosome_lengths)):
        for records in batched(sorted(records_by_chrom[chrom]), RECORDS_PER_BLOCK, strict=False):
            yield chrom_id, list(records)


def _encode_file(magic, chromosome_lengths, blocks, data_count, field_count, summary):
    """`blocks` holds (bounds, uncompressed bytes); bounds are (start chrom id, start, end chrom id, end)."""
    content = bytearray(HEADER.size) + summary
    tree_offset = len(content)
    content += _encode_chromosome_tree(chromosome_lengths)
    data_offset = len(content)
    content += struct.pack("<Q", data_count)
    leaves = []
    for bounds, data in blocks:
        compressed = zlib.compress(data, 1)
        leaves.append((bounds, len(content), len(compressed)))
        content += compressed
    offsets = tree_offset, data_offset, len(content)
    content += _encode_index(leaves, len(content)) + struct.pack("<I", magic)
    buffer_size = max((len(data) for _, data in blocks), default=0)
    summary_offset = HEADER.size if summary else 0
    HEADER.pack_into(
        content, 0, magic, 4, 0, *offsets, field_count, min(field_count, 12), 0, summary_offset, buffer_size, 0
    )
    return content


def _encode_chromosome_tree(chromosome_lengths):
    names = sorted(chromosome_lengths)
    key_size = max(len(name.encode()) for name in names)
    header = struct.pack("<4I2QBBH", CHROMOSOME_TREE_MAGIC, len(names), key_size, 8, len(names), 0, 1, 0, len(names))
    return header + b"".join(
        struct.pack(f"<{key_size}s2I", name.encode(), chrom_id, chromosome_lengths[name])
        for chrom_id, name in enumerate(names)
    )


def _encode_index(leaves, index_offset):
    """An R-tree of two levels over `leaves`, each (bounds, block offset, block size)."""
    groups = list(batched(leaves, CHILDREN_PER_NODE, strict=False))
    assert len(groups) <= CHILDREN_PER_NODE
    bounds = _merge_bounds(leaves) if leaves else (0, 0, 0, 0)
    header = struct.pack(
        "<IIQ4IQII", INDEX_MAGIC, CHILDREN_PER_NODE, len(leaves), *bounds, index_offset, RECORDS_PER_BLOCK, 0
    )
    root, nodes = struct.pack("<BBH", not groups, 0, len(groups)), b""
    nodes_offset = index_offset + len(header) + len(root) + 24 * len(groups)
    for group in groups:
        root += struct.pack("<4IQ", *_merge_bounds(group), nodes_offset + len(nodes))
        nodes += struct.pack("<BBH", 1, 0, len(group))
        nodes += b"".join(struct.pack("<4I2Q", *block_bounds, offset, size) for block_bounds, offset, size in group)
    return header + root + nodes


def _merge_bounds(leaves):
    return *min(bounds[:2] for bounds, _, _ in leaves), *max(bounds[2:] for bounds, _, _ in leaves)
