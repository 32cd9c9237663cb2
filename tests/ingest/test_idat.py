"""Raw arrays: the IDAT format, normalisation against minfi, and entire directories."""

import gzip
import shutil

import numpy as np
import pandas as pd
import pytest
from support.field_defect_data import read_tsv
from support.idat_data import encode_idat, simulate_design, simulate_scan, write_manifest, write_pair

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.ingest.formats import infinium
from epiduck.ingest.formats.idat import parse_idat, read_idat
from epiduck.ingest.inputs import Input
from epiduck.udfs.methylation import normalisation

NAMES = ["200000000001_R01C01", "200000000001_R02C01", "200000000002_R01C01"]
SHEET = "[Header],,,\nProject Name,Made up,,\n,,,\n[Data],,,\nSample_Name,tissue,Sentrix_ID,Sentrix_Position\n"
SHEET += "007,normal,200000000001,R01C01\nB,tumour,200000000001,R02C01\nC,normal,200000000002,R01C01\n"


@pytest.fixture
def reference_directory(shared):
    return shared / "reference/field_defects/idat"


@pytest.fixture
def arrays(tmp_path):
    """Three synthetic arrays in `idats`, their manifest, and their true β."""
    probes, controls = simulate_design(1500)
    truth = {}
    for seed, name in enumerate(NAMES):
        scan, truth[name] = simulate_scan(probes, controls, seed)
        write_pair(tmp_path / "idats", name, scan, zipped=seed == 1)
    return tmp_path / "idats", write_manifest(tmp_path / "made_up.csv", probes, controls), pd.DataFrame(truth)


def read_cells(store):
    joined = "FROM methylation FULL JOIN intensities USING (probe_id, sample_id) ORDER BY sample_id, probe_id"
    return store.sql(joined).df().set_index(["sample_id", "probe_id"])


def read_betas(store, table="methylation"):
    return store.sql(f"FROM {table}").df().pivot(index="probe_id", columns="sample_id", values="beta")


def test_real_files_decode_as_in_illuminaio(reference_directory):
    values = read_tsv(reference_directory / "hm27_idat_values.tsv.gz")
    for row in read_tsv(reference_directory / "hm27_idat_summary.tsv").itertuples():
        scan = read_idat(Input(row.file, reference_directory / row.file))
        assert (scan.barcode, scan.chip_type, scan.position) == (str(row.barcode), row.chip_type, row.position)
        columns = np.array([scan.addresses, scan.mean, scan.sd, scan.n_beads], np.int64).T
        assert columns.sum(axis=0).tolist() == [row.sum_address, row.sum_mean, row.sum_sd, row.sum_beads]
        assert (len(columns), scan.mean.max()) == (row.n_addresses, row.max_mean)
        np.testing.assert_array_equal(columns[::50], values[values.file == row.file].iloc[:, 1:])


def assert_matches_minfi(store, expected, method):
    actual = read_cells(store).loc[expected.index]
    # The reference's tolerances, and the half unit in the last place that storing in 32 bits adds.
    rtol = {"raw": 0, "illumina": 1e-7 + 2**-24, "noob": 1e-5}[method]
    methylated, unmethylated = expected[f"{method}_m"], expected[f"{method}_u"]
    np.testing.assert_allclose(actual.methylated, methylated, rtol=rtol)
    np.testing.assert_allclose(actual.unmethylated, unmethylated, rtol=rtol)
    np.testing.assert_allclose(actual.beta, methylated / (methylated + unmethylated), atol=1e-6)
    listed = actual.beta.notna()
    np.testing.assert_allclose(actual.detection_p[listed], expected.detection_p[listed], rtol=1e-6, atol=1e-44)


def compute_dye_target(scan, controls, green, red):
    """minfi's, which is the level of its first sample."""
    typed = scan.merge(controls, on="address")
    return (typed.green[typed.type.isin(green)].mean() + typed.red[typed.type.isin(red)].mean()) / 2


@pytest.mark.parametrize("method", ["raw", "illumina", "noob"])
def test_real_27k_arrays_match_minfi(store, reference_directory, method):
    green, red = (
        read_idat(Input("A", reference_directory / f"4207113116_A_{colour}.idat")) for colour in ("Grn", "Red")
    )
    first = pd.DataFrame({"address": green.addresses, "green": green.mean, "red": red.mean})
    target = compute_dye_target(
        first, read_tsv(reference_directory / "hm27_controls.tsv"), ["Normalization-Green"], ["Normalization-Red"]
    )
    store.ingest("probes", [reference_directory / "hm27_manifest.tsv.gz", reference_directory / "hm27_controls.tsv"])
    store.ingest("idat", reference_directory, normalisation=method, dye_target=target, background_rank=31)
    assert store.sql("SELECT count(*) FROM intensities").fetchall() == [(2 * 27_578,)]
    assert_matches_minfi(store, read_tsv(reference_directory / "hm27_expected.tsv.gz", index_col=[0, 1]), method)


def test_a_27k_array_needs_no_controls_for_noob_and_keeps_its_signal_under_illuminas_method(store, reference_directory):
    manifest, controls = reference_directory / "hm27_manifest.tsv.gz", reference_directory / "hm27_controls.tsv"
    store.ingest("idat", reference_directory / "4207113116_A_Red.idat", manifest=manifest)
    expected = read_tsv(reference_directory / "hm27_expected.tsv.gz", index_col=[0, 1]).loc[["4207113116_A"]]
    actual = read_cells(store).loc[expected.index]
    np.testing.assert_allclose(actual.beta, expected.noob_m / (expected.noob_m + expected.noob_u), atol=1e-6)
    assert actual.detection_p.isna().all()
    store.ingest(
        "idat", reference_directory, manifest=manifest, controls=controls, normalisation="illumina", replace=True
    )
    assert (read_cells(store).methylated == 0).mean() < 0.02


@pytest.mark.parametrize("method", ["raw", "illumina", "noob"])
def test_real_450k_intensities_match_minfi(store, reference_directory, tmp_path, method):
    scans, controls = (
        read_tsv(reference_directory / "hm450_intensities.tsv.gz"),
        reference_directory / "hm450_controls.tsv",
    )
    for name, scan in scans.groupby("sample_id"):
        write_pair(tmp_path / "idats", name, scan)
    first = scans[scans.sample_id == scans.sample_id[0]]
    target = compute_dye_target(first, read_tsv(controls), ["NORM_C", "NORM_G"], ["NORM_A", "NORM_T"])
    options = {
        "manifest": reference_directory / "hm450_manifest_subset.tsv.gz",
        "controls": controls,
        "dye_target": target,
    }
    store.ingest("idat", tmp_path / "idats", normalisation=method, **options)
    assert_matches_minfi(store, read_tsv(reference_directory / "hm450_expected.tsv.gz", index_col=[0, 1]), method)


def test_swan_matches_minfi_given_its_draw(reference_directory):
    for _, rows in read_tsv(reference_directory / "hm450_swan.tsv.gz").groupby("sample_id"):
        is_type_ii, subset = (rows.type == "II").to_numpy(), rows.in_subset.to_numpy(bool)
        for allele in "mu":
            actual = normalisation.normalise_swan(
                rows[f"raw_{allele}"].to_numpy(float), is_type_ii, subset, rows.background.iloc[0]
            )
            np.testing.assert_allclose(actual, rows[f"swan_{allele}"], rtol=1e-7)


@pytest.mark.parametrize(("method", "error"), [("noob", 0.012), ("illumina", 0.012), ("swan", 0.07)])
def test_true_beta_is_recovered_the_same_alone_and_from_any_form_of_manifest(store, arrays, tmp_path, method, error):
    idats, manifest, truth = arrays
    store.ingest("idat", idats, manifest=manifest, normalisation=method)
    assert (read_betas(store) - truth).abs().mean(axis=None, skipna=False) < error
    probes, controls = simulate_design(1500)
    with epiduck.connect(tmp_path / "other") as other:
        other.ingest("probes", write_manifest(tmp_path / "reversed.csv", probes[::-1], controls[::-1]))
        other.ingest("idat", idats / f"{NAMES[1]}_Grn.idat.gz", normalisation=method)
        pd.testing.assert_frame_equal(read_cells(other), read_cells(store).loc[[NAMES[1]]], check_exact=True)


def test_uncached_intensities_equal_cached_ones(store, arrays, monkeypatch):
    idats, manifest, _ = arrays
    store.ingest("idat", idats, manifest=manifest)
    monkeypatch.setattr(infinium, "_MAX_CACHED_ARRAYS", 1)
    assert [outcome.unchanged for outcome in store.ingest("idat", idats, manifest=manifest)] == [NAMES, NAMES]


def test_each_array_finds_its_own_manifest_and_epicv2_keeps_its_suffixes(store, arrays):
    idats, manifest, _ = arrays
    probes, controls = simulate_design(900, seed=1, suffix="_TC21")
    scan, truth = simulate_scan(probes, controls, 5)
    write_pair(idats, "200000000003_R01C01", scan)
    store.ingest("probes", manifest)
    with pytest.raises(EpiduckError, match="contains only 0 of the 1,500 probes of the table probes"):
        store.ingest("idat", idats)
    store.ingest("probes", write_manifest(manifest.with_name("v2.csv"), probes, controls), table="epicv2")
    store.ingest("idat", idats, table="mixed")
    actual = read_betas(store, "mixed")
    assert actual.count().tolist() == [1500, 1500, 1500, 900]
    assert (actual.iloc[:, 3] - truth).abs().mean() < 0.012
    assert store.sql("SELECT count(*) FROM mixed_intensities").fetchall() == [(5400,)]


def test_a_sheet_in_the_parent_directory_names_the_samples(store, arrays):
    idats, manifest, truth = arrays
    for path in list(idats.iterdir()):
        (idats / path.name[:12]).mkdir(exist_ok=True)
        path.rename(idats / path.name[:12] / path.name)
    (idats / "SampleSheet.csv").write_text(SHEET)
    store.ingest("idat", str(idats / "*" / "*.idat*"), manifest=manifest)
    assert (read_betas(store) - truth.set_axis(["007", "B", "C"], axis=1)).abs().mean(axis=None, skipna=False) < 0.012
    listed = store.sql("SELECT sample_id, tissue FROM samples ORDER BY 1").fetchall()
    assert listed == [("007", "normal"), ("B", "tumour"), ("C", "normal")]
    (idats / "SampleSheet.csv").unlink()
    store.ingest("idat", idats, manifest=manifest)
    assert read_betas(store).columns.tolist() == ["007", "B", "C"]


@pytest.mark.parametrize(
    "sheet",
    [
        SHEET.replace("\nC,", "\n007,"),
        "sample_id;tissue;Basename\n"
        + "".join(f"{i};{t};/scans/{n}\n" for i, t, n in zip("ABC", "ntn", NAMES, strict=True)),
    ],
    ids=["replicates of one name", "Basename"],
)
def test_every_array_of_a_sheet_is_a_distinct_described_sample(store, arrays, sheet):
    idats, manifest, _ = arrays
    (idats / "sample_sheet.csv").write_text(sheet)
    shutil.copy(manifest, idats)
    store.ingest("idat", idats)
    described = "SELECT tissue[1], count(*) FROM methylation JOIN samples USING (sample_id) GROUP BY sample_id, tissue"
    assert sorted(store.sql(described).fetchall()) == [("n", 1500), ("n", 1500), ("t", 1500)]


def test_a_sheet_that_comes_later_makes_no_second_copy(store, arrays, tmp_path):
    idats, manifest, _ = arrays
    store.ingest("idat", idats, manifest=manifest)
    (tmp_path / "sheet.csv").write_text(SHEET)
    store.ingest("idat", idats, manifest=manifest, sheet=tmp_path / "sheet.csv")
    assert read_betas(store).columns.tolist() == NAMES
    tissues = store.sql("SELECT tissue, count(*) FROM methylation JOIN samples USING (sample_id) GROUP BY ALL")
    assert dict(tissues.fetchall()) == {"normal": 3000, "tumour": 1500}
    (tmp_path / "sheet.csv").write_text(SHEET.replace("2000", "3000"))
    with pytest.raises(EpiduckError, match="describes none of the arrays"):
        store.ingest("idat", idats, manifest=manifest, sheet=tmp_path / "sheet.csv")


def test_a_gdc_download_with_a_directory_for_each_file(store, arrays):
    idats, manifest, truth = arrays
    lines = ["File ID\tFile Name\tData Type\tCase ID\tSample ID"]
    for index, path in enumerate(sorted(idats.iterdir())):
        (idats / f"file{index}").mkdir()
        path.rename(idats / f"file{index}" / path.name)
        lines.append(
            f"file{index}\t{path.name}\tMasked Intensities\tTCGA-AA-000{index // 2}\tTCGA-AA-000{index // 2}-01A"
        )
    sheet = idats.with_name("gdc_sample_sheet.tsv")
    sheet.write_text("\n".join(lines))
    store.ingest("idat", idats, sheet=sheet, manifest=manifest)
    truth.columns = [f"TCGA-AA-000{index}-01A" for index in range(3)]
    assert (read_betas(store) - truth).abs().mean(axis=None, skipna=False) < 0.012


def test_unmeasured_and_undetected_probes(store, tmp_path, caplog):
    probes, controls = simulate_design(1000)
    scan, _ = simulate_scan(probes, controls, 0)
    dark = probes[probes.Infinium_Design_Type == "II"][:100]
    scan.loc[scan.address.isin(dark.AddressA_ID), ["green", "red"]] = 300
    write_pair(tmp_path / "idats", NAMES[0], scan, beads=12 * (scan.address != dark.AddressA_ID.iloc[0]))
    manifest = write_manifest(tmp_path / "made_up.csv", probes, controls)
    store.ingest("idat", tmp_path / "idats", manifest=manifest, normalisation="none", beta_offset=100)
    assert "10% of probes have a detection p above 0.01" in caplog.text
    actual = read_cells(store)
    assert (len(actual), (actual.detection_p > 0.01).sum()) == (999, 99)
    np.testing.assert_allclose(
        actual.beta, actual.methylated / (actual.methylated + actual.unmethylated + 100), rtol=1e-6
    )
    store.ingest("idat", tmp_path / "idats", manifest=manifest, max_detection_p=0.01, replace=True)
    assert set(read_betas(store).index) == set(probes.IlmnID) - set(dark.IlmnID)


def swap_channels(green, red):
    data = green.read_bytes()
    shutil.copy(red, green)
    red.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda green, red: red.unlink(), "has no 200000000001_R01C01_Red.idat in its directory"),
        (lambda green, red: red.write_bytes(red.read_bytes()[:9000]), "Red.idat is corrupt or truncated"),
        (lambda green, red: red.write_bytes(gzip.compress(red.read_bytes())[:-900]), "Red.idat cannot be read"),
        (lambda green, red: red.write_bytes(b""), "Red.idat is not an IDAT file"),
        (lambda green, red: red.write_bytes(b"IDAT\1" + bytes(99)), "IDAT version 1"),
        (lambda green, red: red.write_bytes(gzip.compress(bytes(2**24), 1) * 17), "more than 256 MB"),
        (lambda green, red: shutil.copy(green, red), "one is a copy"),
        (lambda green, red: shutil.copy(red.with_name(f"{NAMES[2]}_Red.idat"), red), "different arrays"),
        (lambda green, red: red.rename(red.with_name("scan.idat")), "has no colour channel in its name"),
        (swap_channels, "are swapped"),
    ],
)
def test_a_bad_pair_is_named_and_nothing_is_stored(store, arrays, damage, message):
    idats, manifest, _ = arrays
    damage(idats / f"{NAMES[0]}_Grn.idat", idats / f"{NAMES[0]}_Red.idat")
    with pytest.raises(EpiduckError, match=message):
        store.ingest("idat", idats, manifest=manifest)
    assert read_cells(store).empty


def test_invalid_manifests_and_options_are_reported(store, arrays, tmp_path):
    idats, manifest, _ = arrays
    probes, _ = simulate_design(1500)
    probes.to_csv(tmp_path / "no_controls.csv", index=False)
    probes[["IlmnID", "CHR", "MAPINFO"]].to_csv(tmp_path / "positions.csv", index=False)
    pd.concat([probes, probes[:1]]).to_csv(tmp_path / "twice.csv", index=False)
    for options, message in [
        ({"manifest": tmp_path / "twice.csv"}, r"line 1502: cg\d+ is listed twice"),
        ({}, "Pass it with --manifest"),
        ({"manifest": tmp_path / "no_controls.csv"}, "normalisation controls.*--controls"),
        ({"manifest": tmp_path / "positions.csv"}, "lacks the probe address"),
        ({"manifest": manifest, "beta_offset": -1}, "--beta-offset is -1"),
        ({"manifest": manifest, "sample": "one"}, "--sample names one array"),
    ]:
        with pytest.raises(EpiduckError, match=message):
            store.ingest("idat", idats, **options)


def test_fuzzed_files_are_read_or_rejected_clearly():
    rng = np.random.default_rng(0)
    addresses, means = np.arange(20) * 1000 + 7, rng.integers(0, 2**16, 20)
    content = encode_idat(addresses, means)
    assert parse_idat(content, "whole").mean.tolist() == means.tolist()
    for length in range(len(content)):
        with pytest.raises(EpiduckError, match=r"^cut is (corrupt or truncated|not an IDAT)"):
            parse_idat(content[:length], "cut")
    rejected_count = 0
    for _ in range(5000):
        data = bytearray(content)
        for index in rng.integers(0, rng.choice([100, len(data)]), rng.integers(1, 4)):
            data[index : index + rng.integers(1, 3)] = (
                rng.choice([0, 127, 128, 255, rng.integers(256)], rng.integers(1, 3)).astype("u1").tobytes()
            )
        try:
            scan = parse_idat(bytes(data), "fuzzed")
        except EpiduckError as error:
            rejected_count += str(error).startswith("fuzzed is")
            assert str(error).startswith("fuzzed is")
        else:
            assert len(scan.mean) == len(set(scan.addresses)) <= 20
    assert 2500 < rejected_count < 5000


@pytest.mark.parametrize("other", [{"normalisation": "swan"}, {"beta_offset": 100}])
def test_a_table_has_one_normalisation(store, arrays, other):
    idats, manifest, _ = arrays
    store.ingest("idat", idats / f"{NAMES[0]}_Grn.idat", manifest=manifest)
    with pytest.raises(EpiduckError, match=r"cannot mix normalisation noob with (swan|noob \(--beta-offset 100\))"):
        store.ingest("idat", idats / f"{NAMES[2]}_Grn.idat", manifest=manifest, **other)
    store.ingest("idat", idats / f"{NAMES[2]}_Grn.idat", manifest=manifest, normalisation="noob", beta_offset=0)
    assert len(store.ingest("idat", idats, manifest=manifest, replace=True, **other)[0].replaced) == 2
