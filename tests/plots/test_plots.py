"""Figures and the report."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.plots import imprinting, pedigrees, report_sections
from epiduck.plots.catalog import FIGURES
from epiduck.udfs.core import declare

HOSTILE = "<script>document.title='run'</script>$\\frac{$_"


@pytest.fixture(scope="module")
def demo(demo_path):
    with epiduck.connect(demo_path) as store:
        yield store


def get_texts(figure):
    return [item.get_text() for item in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


@pytest.mark.parametrize("name", FIGURES)
def test_every_figure_draws_from_the_demo_with_labelled_axes(demo, tmp_path, name):
    query = None if FIGURES[name].default else "SELECT age, survival_time, tissue FROM samples"
    figure = demo.plot(name, query, tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert any(axes.get_xlabel() or axes.get_ylabel() for axes in figure.axes) or figure.get_supylabel()


@pytest.mark.parametrize(("extension", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_users_text_is_drawn_as_it_is(store, tmp_path, extension, start):
    store.sql(
        "CREATE TEMP TABLE t AS SELECT range AS x, range AS y, ['_a', ?][range % 2 + 1] AS label FROM range(4)",
        [HOSTILE],
    )
    figure = store.plot("scatter", "t", path := tmp_path / f"figure.{extension}")
    assert {"_a (2)", f"{HOSTILE} (2)"} <= set(get_texts(figure))
    assert path.read_bytes().startswith(start)


def test_the_figures_statistics_are_those_of_sql(demo):
    [(p,)] = demo.sql("SELECT log_rank_test(survival_time, died, subtype).p_value FROM subjects").fetchall()
    assert f"Log-rank p = {p:.2g}" in get_texts(demo.plot("kaplan-meier"))
    assert any(
        text.startswith("AUC 0.75")
        for text in get_texts(demo.plot("roc", "SELECT range AS score, range % 2 = 1 AS is_case FROM range(4)"))
    )


def test_survival_curves_count_each_subject_once(demo):
    query = "SELECT subject_id, survival_time, if(died, 'Dead', 'Alive') AS died, subtype FROM samples, range(3)"
    assert get_texts(demo.plot("kaplan-meier", query + " WHERE died NOTNULL")) == get_texts(demo.plot("kaplan-meier"))


def test_the_manhattan_threshold_counts_tests_with_no_position(store):
    store.ingest("probes", {"probe_id": ["cg0", "cg1"], "chrom": ["chr1", "chr2"], "pos": [5, 9]})
    query = "SELECT if(i < 99, 'cg' || i, 'chr3:70') AS probe_id, 0.5 AS p_value FROM range(100) t(i)"
    assert "Bonferroni threshold, 0.05 / 100 (97 have no position)" in get_texts(store.plot("manhattan", query))


@pytest.mark.parametrize("control", ["Solid Tissue Normal", "adjacent"])
def test_the_default_comparison_reads_any_tissue_labels(store, control):
    ids, rng = [f"s{index}" for index in range(12)], np.random.default_rng(0)
    store.ingest("samples", {"sample_id": ids, "tissue": ["Primary Tumor"] * 6 + [control] * 5 + ["blood"]})
    m_values = {name: rng.normal(0, 0.1, 20) + 3 * (index < 6) for index, name in enumerate(ids)}
    store.ingest("methylation", {"probe_id": [f"cg{index}" for index in range(20)], **m_values}, scale="m")
    assert "Higher (20)" in get_texts(store.plot("volcano"))


def test_the_fitted_mixture_matches_simulated_samples():
    rng, n = np.random.default_rng(0), 200_000
    depth, alleles = rng.integers(1, 60, n), rng.random((2, n)) > 0.7
    share = (alleles[0] + 0.2 * alleles[1]) / 1.2
    alt = rng.binomial(depth, share * 0.99 + (1 - share) * 0.01)
    observed = np.bincount(np.minimum(alt * imprinting.BINS // depth, imprinting.BINS - 1))
    expected = imprinting._compute_expected_counts(
        depth, pd.Series({"ref_freq": 0.7, "i_hat": 0.8, "pooled_error_rate": 0.01})
    )
    assert np.abs((observed - expected) / np.sqrt(expected)).max() < 4


def test_real_pedigrees_are_laid_out_without_collisions(shared):
    people = pd.read_csv(shared / "reference/heritability/real_pedigree.tsv.gz", sep="\t", dtype=str)
    for _, family in people.groupby(people.columns[0]):
        parents = {row[1]: tuple(item for item in row[2:4] if item != "0") for row in family.itertuples(index=False)}
        generation = pedigrees._assign_generations(parents)
        x = pedigrees._compute_x_positions(parents, generation)
        assert all(generation[parent] < generation[child] for child in parents for parent in parents[child])
        for level in set(generation.values()):
            assert (np.diff(sorted(x[item] for item in parents if generation[item] == level)) > 0.99).all()


def test_a_query_that_cannot_be_drawn_says_why(demo):
    for name, query, message in (
        ("volcano", "samples", "needs the columns effect or delta_beta"),
        ("betas", "samples", "enough to look them up by"),
        ("qq", "SELECT 0.5 AS p_value WHERE false", "no rows"),
        ("qq", "SELECT NULL::DOUBLE AS p_value", "No row has a value for p_value"),
        ("qq", "SELECT 'x' AS p_value", "p_value is text"),
        ("betas", "probes", "7,000 panels"),
        ("pie", None, "Choose from: allele-fractions"),
    ):
        with pytest.raises(EpiduckError, match=message):
            demo.plot(name, query)


def test_quick_plots_in_the_terminal(store, command):
    lines = command("plot", store.root, "histogram", "SELECT unnest([0, 0, 0, 1]) AS x").stdout.splitlines()
    assert lines[0] == "x: 4 values from 0 to 1" and [line.split()[-1] for line in lines[1:]] == ["3", "1"]
    lines = command("plot", store.root, "scatter", "SELECT range AS x, range AS y FROM range(2)").stdout.splitlines()
    assert lines[1].endswith("⠈") and lines[-3].endswith("│⡀")


def inspect_in_chromium(page, directory):
    """Load `page` in Chromium and return its title, headings, image widths, script count, text and overflow."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    quiet += " disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page_summary = """{title: document.title, headings: [...document.querySelectorAll('h2')].map(h => h.textContent),
        images: [...document.images].map(i => i.naturalWidth), scripts: document.scripts.length,
        text: document.body.innerText, overflow: document.documentElement.scrollWidth > innerWidth}"""
    (directory / "frame.html").write_text(
        f"""<iframe src="{page.as_uri()}" width="1200" onload="const innerWidth = 1200, document = this.contentDocument;
        window.document.body.textContent = encodeURIComponent(JSON.stringify({page_summary}))"></iframe>"""
    )
    arguments = [*flags, "--allow-file-access-from-files", f"--user-data-dir={directory / 'profile'}", "--dump-dom"]
    dom = subprocess.run(
        [browser, *arguments, (directory / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(unquote(re.search(r"<body>(.*)</body>", dom.stdout, re.S)[1]))


@pytest.mark.slow
def test_the_demo_ends_with_a_report_of_all_five_studies(command, tmp_path):
    printed = command("demo", tmp_path / "demo").stdout
    assert "12 of 12 planted genes, and 0 others" in printed
    assert {"imprinted_snps.parquet", "subtypes.parquet"} <= {
        item.name for item in (tmp_path / "demo-files/results").iterdir()
    }
    page = inspect_in_chromium(tmp_path / "demo-files/report.html", tmp_path)
    studies = [
        "Imprinting",
        "Heritable methylation",
        "Field defects",
        "Subtypes and BRCA1/2 status",
        "Somatic variants and lincRNAs",
    ]
    assert {"Contents", "Quality control", *studies, "Provenance"} <= set(page["headings"])
    assert len(page["images"]) >= 14 and min(page["images"]) > 300
    assert "Not run" not in page["text"] and not page["overflow"]
    assert not re.search(r"(src|href)=\"(?!data:|#)", (tmp_path / "demo-files/report.html").read_text())


def test_users_text_stays_text_in_the_report(store, command, tmp_path):
    store.ingest("methylation", {"probe_id": [HOSTILE, "b"], HOSTILE: [0.5, 0.1], "s": [0.2, 0.1]})
    store.ingest("table", {"x": [1]}, table=HOSTILE.replace(".", " "))
    store.sql(f'CREATE VIEW field_defects AS SELECT probe_id AS "<img src=x>" FROM methylation /* </pre>{HOSTILE} */')
    command("report", store.root, tmp_path / "report.html")
    page = inspect_in_chromium(tmp_path / "report.html", tmp_path)
    assert (page["title"], page["scripts"]) == ("store: epiduck report", 0)
    assert HOSTILE in page["text"] and "<img src=x>" in page["text"] and 0 not in page["images"]


def test_the_demo_keeps_out_of_a_real_store(store, command):
    store.ingest("samples", {"sample_id": ["real"]})
    assert "did not make" in command("demo", store.root, code=1).stderr


@pytest.mark.slow
def test_the_report_runs_each_analysis_once(demo_store, tmp_path, monkeypatch):
    calls, run = Counter(), declare.Function._call_table_function
    monkeypatch.setattr(
        declare.Function,
        "_call_table_function",
        lambda self, *arguments: calls.update([self.name]) or run(self, *arguments),
    )
    monkeypatch.setattr(report_sections, "SECTIONS", report_sections.SECTIONS[2:4])
    demo_store.report(tmp_path / "report.html")
    assert (calls["differential_methylation"], calls["mark_association"]) == (1, 1)
    assert (tmp_path / "report.html").read_text().count("<img") == 5


def test_a_pedigree_with_no_disease_and_a_sheet_with_no_tissue_are_still_drawn(store, tmp_path):
    people = list("abcdefgh")
    parents = {"father_id": [None] * 2 + ["a"] * 6, "mother_id": [None] * 2 + ["b"] * 6}
    store.ingest("pedigree", {"family_id": ["f"] * 8, "individual_id": people, **parents})
    beta = np.random.default_rng(0).random((8, 20))
    store.ingest(
        "methylation", {"probe_id": [f"cg{index}" for index in range(20)], **dict(zip(people, beta, strict=True))}
    )
    store.report(tmp_path / "report.html")
    drawn = re.findall(r'alt="(.*?)"', (tmp_path / "report.html").read_text())
    assert drawn == [FIGURES["pedigree"].summary, FIGURES["pca"].summary]


def test_segments_are_drawn_without_log_ratios_and_log_ratios_without_segments(store):
    intervals = {"chrom": ["chr1", "chr2"], "start_pos": [1, 1], "end_pos": [900, 500]}
    store.ingest("segments", {"sample_id": ["a", "a"], **intervals, "seg_mean": [0.5, 0.0]})
    assert "a" in get_texts(store.plot("copy-number"))
    store.ingest("log-ratios", {"chrom": ["chr1", "chr2"], "pos": [5, 9], "b": [0.1, -0.2]})
    assert "b" in get_texts(store.plot("copy-number", "SELECT 'b' AS sample_id"))
