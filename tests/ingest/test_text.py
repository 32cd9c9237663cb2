"""Files as people save them, the limits, and round trips of every kind. Every file here is synthetic."""

import csv
import gzip
import io
import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.ingest_files import (
    fetch_sorted_rows,
    write_table,
)

from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import ASSAYS
from epiduck.ingest.tabular import delimited, header
from epiduck.store.format.schemas import ROW_KINDS

CLEAN = "sample_id\tchrom\tstart_pos\tend_pos\tseg_mean\tnote\n007\t1\t5\t1200\t0.25\tT\n007\tX\t1\t9\tNA\tT\n"
RESAVED = {
    "commas": lambda text: text.replace("\t", ","),
    "bars": lambda text: text.replace("\t", "|"),
    "aligned with spaces": lambda text: text.replace("\t", "   "),
    "decimal commas": lambda text: text.replace("\t", ";").replace("0.25", "0,25"),
    "thousands": lambda text: text.replace("1200", "1,200"),
    "whole numbers with a point": lambda text: re.sub(r"\t(\d+)(?=\t)", r"\t\1.0", text),
    "quoted": lambda text: re.sub(r"[^\t\n]+", r'"\g<0>"', text),
    "padded": lambda text: text.replace("\t", " \t "),
    "upper case": lambda text: text.upper(),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Macintosh": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\t\t\t\t\t\n \n"),
    "a title": lambda text: "Segments, batch 3\t\t\t\t\t\nMade by\tus\t\t\t\t\n\n" + text,
    "comments": lambda text: "# a\n" + text + "# the end\n",
    "a repeated header": lambda text: text + text.partition("\n")[0],
    "a last separator": lambda text: text.replace("\n", "\t\n"),
    "no last newline": str.rstrip,
    **{f"missing as {word!r}": lambda text, w=word: text.replace("NA", w) for word in ("", "NaN", "#N/A", "null", "-")},
}


@pytest.mark.parametrize("way", RESAVED)
def test_a_resaved_file_gives_the_same_rows(store, tmp_path, way):
    (tmp_path / "saved.txt").write_bytes(RESAVED[way](CLEAN).encode())
    store.ingest("segments", tmp_path / "saved.txt")
    expected = [("007", "chr1", 5, 1200, 0.25, "T"), ("007", "chrX", 1, 9, None, "T")]
    assert (
        fetch_sorted_rows(store, "SELECT sample_id, chrom, start_pos, end_pos, seg_mean, note FROM segments")
        == expected
    )


def test_types_are_inferred_from_all_chunks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2**8)
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 1)
    early = "".join(f's{i} F 7 1 1 NA TRUE "a\nb"\n' for i in range(200))
    store.ingest(
        "samples",
        write_table(tmp_path, "s.csv", f"sample_id sex code x c late ok t\n{early}z F 007 1.5 X 3 false t", ","),
    )
    assert list(map(str, store.sql("FROM samples").types))[2:] == [
        *("VARCHAR", "VARCHAR", "DOUBLE", "VARCHAR", "BIGINT", "BOOLEAN", "VARCHAR")
    ]
    assert fetch_sorted_rows(store, "SELECT code, t, count(*) FROM samples GROUP BY ALL") == [
        ("007", "t", 1),
        ("7", "a\nb", 200),
    ]


def test_dates_are_parsed_in_any_unambiguous_format(store, tmp_path, caplog):
    text = """#id iso day_first month_first named either impossible purity arm
        a 2021-03-14 14.03.2021 3/14/2021 14-Mar-2021 1/2/2021 2021-02-30 0.5 case
        b 2021-03-02 02.03.2021 3/2/2021 2-Mar-2021 2/1/2021 2021-02-02 0.25 Case
        c NA NA NA NA NA NA low control"""
    store.ingest("table", write_table(tmp_path, "t.tsv", text), table="t")
    actual = fetch_sorted_rows(
        store, "SELECT iso, day_first, month_first, named, either, impossible FROM t WHERE id = 'b'"
    )
    assert actual == [(*[date(2021, 3, 2)] * 4, "2/1/2021", "2021-02-02")]
    for doubt in ("either is kept as text", "'low' is not a number", "both 'Case' and 'case'"):
        assert doubt in caplog.text


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_export_reads_back_as_what_is_stored(store, tmp_path, name):
    for kind in ("allele_counts", "methylation", "expression", "log_ratios", "segments", "pedigree"):
        store.ingest(kind, simulate_rows(kind, np.random.default_rng(3)), build="hg38")
        store.export(kind, tmp_path / name)
        [outcome] = store.ingest(kind, tmp_path / name)
        assert outcome.unchanged and not outcome.rows_stored, kind


@pytest.mark.parametrize("fault", ["x", "2"])
def test_an_error_in_a_later_chunk_reports_its_line(store, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2**8)
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 1)
    lines = ["A title", "probe_id a b", *(f"cg{i} 0 1" if i % 7 else ("", "# note")[i % 2] for i in range(500))]
    lines[401] = f"cgX 0 {fault}"
    with pytest.raises(EpiduckError, match=r"line 402\b"):
        store.ingest("methylation", write_table(tmp_path, "m.tsv", "\n".join(lines)))


def test_other_encodings_must_be_named(store, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "s.tsv").write_text("sample_id\tsite\na\tTübingen\n", encoding)
        with pytest.raises(EpiduckError, match=f"--encoding {encoding}"):
            store.ingest("samples", tmp_path / "s.tsv")
        store.ingest("samples", tmp_path / "s.tsv", encoding=encoding)
    assert fetch_sorted_rows(store, "SELECT site FROM samples") == [("Tübingen",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"x" * (header.MAX_LINE_BYTES + 1), "longer than the limit"),
        (lambda: b"sample_id\n" + b"a\n" * 99 + b"x" * 2 * header.MAX_LINE_BYTES, "longer than the limit"),
        (lambda: b"a," * header.MAX_COLUMNS + b"a\n", "exceeds the limit of"),
        (lambda: gzip.compress(b"sample_id\n" + b"".join(b"%d\n" % i for i in range(10**5)))[:-900], "truncated"),
        (lambda: b'sample_id,x\na,"open\nb,2\n', "line 2: a quote is never closed"),
        (lambda: b"PAR1 and no more", "cannot be read"),
        (lambda: b"", "no rows"),
    ],
)
def test_non_tabular_input_is_rejected(store, tmp_path, content, message):
    (tmp_path / "s").write_bytes(content())
    with pytest.raises(EpiduckError, match=message):
        store.ingest("samples", tmp_path / "s")


@pytest.mark.slow
def test_corrupt_text_gives_a_result_or_a_message(store, tmp_path):
    rng, outcomes = np.random.default_rng(1), set()
    matrix = "probe_id\ta\tb\ncg1\t0.5\t0.25\ncg2\tNA\t1\n"
    for number in range(120):
        kind, text = (("segments", CLEAN), ("methylation", matrix), ("expression", matrix), ("samples", CLEAN))[
            number % 4
        ]
        damaged = bytearray(text.encode())
        for offset in rng.integers(0, len(damaged), 3):
            damaged[offset : offset + 1] = rng.choice(
                [b"", b'"', b"\t", b"\n", b"\r", b",", b"#", b"\xff", b" ", b"-", b"e9"]
            )
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            outcomes.add(type(store.ingest(kind, tmp_path / "damaged", table=f"t{number}")))
        except EpiduckError as error:
            assert "damaged" in str(error)
            outcomes.add(EpiduckError)
    assert outcomes == {list, EpiduckError}


def simulate_rows(kind, rng):
    """Distinct rows of a kind, as the store would give them back."""
    n = int(rng.integers(2, 60))
    number = rng.permutation(n)
    samples = [("007", "T", "a b", 'q"r', "ü,;")[i % 5] for i in number]
    names, fractions = [f"n{i // 5}" for i in number], (rng.integers(0, 65, n) / 64).tolist()
    site = {"chrom": [("chr1", "chrX")[i // 5 % 2] for i in number], "pos": (number // 10 * 1000 + 1).tolist()}
    alleles = {**site, "ref": ["T"] * n, "alt": ["C"] * n}
    counts = {name: rng.integers(0, 5000, n).tolist() for name in ("ref_count", "alt_count")}
    interval = {"chrom": site["chrom"], "start_pos": site["pos"], "end_pos": [pos + 9 for pos in site["pos"]]}
    nullable = [None if x < 0.2 else x for x in fractions[1:]] + [0.5]
    people = [f"0{i}" for i in range(n)]
    return {
        "samples": {"sample_id": people, "subject_id": samples, "sex": ["F"] * n, "age": nullable},
        "pedigree": {
            "family_id": ["1"] * n,
            "individual_id": people,
            "father_id": [None, *people[:-1]],
            "mother_id": [None] * n,
            "affected": [x and x > 0.6 for x in nullable],
        },
        "allele_counts": {"sample_id": samples, **alleles, **counts},
        "genotypes": {"sample_id": samples, **alleles, "dosage": fractions},
        "variants": {"sample_id": samples, **alleles, **counts, "vaf": fractions},
        "methylation": {"probe_id": names, "sample_id": samples, "beta": fractions},
        "expression": {"gene": names, "sample_id": samples, "value": rng.normal(size=n).tolist()},
        "log_ratios": {"sample_id": samples, **site, "log2_ratio": rng.normal(size=n).tolist()},
        "segments": {"sample_id": samples, **interval, "seg_mean": nullable},
        "gene_copy_number": {"sample_id": samples, "gene": names, "state": (number % 5 - 2).tolist()},
        "probes": {"probe_id": people, **site},
        "genes": {"gene": names, **interval},
        "regions": {"track": samples, **interval, "score": nullable},
        "table": {"code": people, "text": samples, "x": nullable, **counts},
    }[kind]


def as_matrix(columns):
    features, samples, values = columns.values()
    cells = dict(zip(zip(features, samples, strict=True), values, strict=True))
    listed = list(dict.fromkeys(features))
    return {next(iter(columns)): listed, **{s: [cells.get((f, s)) for f in listed] for s in dict.fromkeys(samples)}}


def save_columns(columns, path, rng):
    if rng.random() < 0.2:
        pq.write_table(pa.table(columns), path)
        return path
    text, separator = io.StringIO(), str(rng.choice(list("\t,;")))
    missing, point = str(rng.choice(["", "NA", "NaN"])), "," if separator == ";" else "."
    writer = csv.writer(text, delimiter=separator, lineterminator=str(rng.choice(["\n", "\r\n"])))
    writer.writerow(columns)
    for row in zip(*columns.values(), strict=True):
        writer.writerow(missing if x is None else repr(x).replace(".", point) if type(x) is float else x for x in row)
    path.write_bytes((gzip.compress if rng.random() < 0.3 else bytes)(text.getvalue().encode()))
    return path


@pytest.mark.parametrize("kind", sorted({*ASSAYS, *ROW_KINDS} - {"intensities", "spots", "subjects"}))
def test_round_trip(store, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 1)
    for seed in range(5):
        rng = np.random.default_rng([seed, *kind.encode()])
        monkeypatch.setattr(delimited, "CHUNK_BYTES", int(rng.choice([200, 2**20])))
        columns = simulate_rows(kind, rng)
        table = as_matrix(columns) if kind in ("methylation", "expression") and seed % 2 else columns
        store.ingest(kind, save_columns(table, tmp_path / "data", rng), table=f"t{seed}")
        actual = store.sql(f"SELECT {', '.join(columns)} FROM t{seed}").fetchall()
        assert sorted(actual, key=str) == sorted(zip(*columns.values(), strict=True), key=str), seed
