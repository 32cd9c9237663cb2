"""Every example in the manual runs as printed, through the interface that it shows, in a new process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import termios
from collections import defaultdict

import duckdb
import pandas as pd
import pytest
from pexpect.fdpexpect import fdspawn
from support.doc_examples import PAGES, parse_code_blocks
from support.doc_inputs import INPUT_WRITER_BY_PAGE, read_demo_input

import epiduck

TESTED_LANGUAGES = {"sql", "sh", "console", "python", "toml"}
# The reason that a block is not run, by its page and a substring that identifies it.
EXEMPTIONS = {
    ("README.md", "bin/epiduck demo"): "installs the package; CI runs it",
    ("README.md", "bin/pytest"): "runs this suite; CI runs it",
    ("benchmarks.md", "benchmarks/run.py --size"): "takes hours",
    ("contributing.md", "──ingest──▶"): "a diagram",
    ("contributing.md", "def mean_difference("): "a source file's template, which imports the reader's own kernel",
    ("jobs.md", "dask_jobqueue"): "needs a Slurm cluster",
    ("using.md", "arrow::read_parquet"): "needs R's arrow package",
}
TIMEOUT_SECONDS = 900
PROMPT = "epiduck> "
END_OF_BLOCK = "end_of_block"


def is_matching_exemption(block, page_name, substring):
    return block.page_name == page_name and substring in block.code


ALL_BLOCKS = [block for page in PAGES for block in parse_code_blocks(page)]
BLOCKS = [block for block in ALL_BLOCKS if not any(is_matching_exemption(block, *key) for key in EXEMPTIONS)]
# Its blocks build on each other across languages, so tests/jobs/test_cluster.py runs them in order.
TUTORIAL_PAGE = "own-functions.md"


def parametrize_by_page(language):
    """Run a test on each page's blocks in `language`. The function reference is split by section."""
    groups = defaultdict(list)
    for block in BLOCKS:
        if block.language == language and block.page_name != TUTORIAL_PAGE:
            suffix = f":{block.section}" if block.page_name == "functions.md" else ""
            groups[block.page_name + suffix].append(block)
    return pytest.mark.parametrize("blocks", list(groups.values()), ids=list(groups))


@pytest.fixture(autouse=True)
def launcher(tmp_path_factory, monkeypatch):
    """Put an `epiduck` command that uses this interpreter on PATH, and isolate the REPL's history."""
    directory = tmp_path_factory.mktemp("launcher")
    (directory / "epiduck").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m epiduck "$@"\n')
    (directory / "epiduck").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("XDG_STATE_HOME", str(directory / "state"))


@pytest.fixture
def directory(blocks, demo_path, tmp_path):
    """A working directory with the files that the page's examples name."""
    INPUT_WRITER_BY_PAGE[blocks[0].page_name](tmp_path, demo_path)
    return tmp_path


@pytest.fixture(scope="module")
def materialized_demo_path(demo_path, tmp_path_factory):
    """The demo store, with stored results for the slow views that many function examples read."""
    with epiduck.connect(shutil.copytree(demo_path, tmp_path_factory.mktemp("examples") / "store")) as store:
        store.materialize("imprinted_snps", "somatic_calls", "brcaness")
        return store.root


def run_process(arguments, directory, stdin=""):
    return subprocess.run(
        arguments, cwd=directory, input=stdin, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def run_checked(arguments, directory):
    process = run_process(arguments, directory)
    assert process.returncode == 0, process.stderr
    return process.stdout


def assert_outputs_exist(block, directory):
    for name in re.findall(r"\w+\.(?:png|svg|pdf|parquet)\b", block.code):
        assert (directory / name).stat().st_size, f"{block}: {name} is empty"


def parse_json_values(text):
    while text := text.lstrip():
        value, end_index = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end_index:]


def assert_repl_transcript(command_line, transcript, directory):
    """Type each prompted line of `transcript` at a terminal, and expect its other lines in the output."""
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "LINES": "50", "COLUMNS": "200"}
    # pexpect.spawn calls forkpty(), which can deadlock in a process that has threads.
    controller, device = os.openpty()
    termios.tcsetwinsize(device, (50, 200))
    with (
        subprocess.Popen(
            shlex.split(command_line), cwd=directory, env=environment, stdin=device, stdout=device, stderr=device
        ) as process,
        fdspawn(controller, encoding="utf-8", timeout=TIMEOUT_SECONDS, use_poll=True) as terminal,
    ):
        os.close(device)
        output = ""
        for line in [*re.findall(rf"^{PROMPT}(.*)", transcript, re.M), ".quit"]:
            # Each prompt enables bracketed paste once, whereas its text is printed at every redraw.
            terminal.expect_exact("\x1b[?2004h")
            output += terminal.before
            terminal.send(f"{line}\r")
        output += terminal.read()
    assert process.returncode == 0 and "Error" not in output, output
    output = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", output)
    actual_lines = [line.rstrip() for line in output.splitlines()]
    expected_lines = [line for line in transcript.splitlines() if not line.startswith(PROMPT)]
    assert [line for line in actual_lines if line in expected_lines] == expected_lines, output


def test_every_block_has_a_runner():
    assert [f"{block} ({block.language!r})" for block in BLOCKS if block.language not in TESTED_LANGUAGES] == []


def test_every_fence_is_parsed():
    fence_count = sum(len(re.findall(r"^[ >]*(?:```|~~~)", page.read_text(), re.M)) for page in PAGES)
    assert fence_count == 2 * len(ALL_BLOCKS)


def test_every_exemption_matches_one_block():
    counts = {key: sum(is_matching_exemption(block, *key) for block in ALL_BLOCKS) for key in EXEMPTIONS}
    assert counts == dict.fromkeys(EXEMPTIONS, 1)


@pytest.mark.slow
@parametrize_by_page("sql")
def test_sql_examples_return_rows(blocks, demo_path, request, tmp_path):
    """A piped REPL prints every statement's result, and keeps TEMP objects for the page's later blocks."""
    is_reference = blocks[0].page_name == "functions.md"
    shutil.copytree(request.getfixturevalue("materialized_demo_path") if is_reference else demo_path, tmp_path / "demo")
    script = "".join(f"{block.code}SELECT 1 AS {END_OF_BLOCK};\n" for block in blocks)
    process = run_process(["epiduck", "repl", "demo"], tmp_path, stdin=f".mode json\n{script}")
    results = parse_json_values(process.stdout)
    for block in blocks:
        row_counts = []
        for rows in results:
            if rows == [{END_OF_BLOCK: 1}]:
                break
            row_counts.append(len(rows))
        else:
            pytest.fail(f"{block} failed:\n{block.code}\n{process.stderr}")
        query_count = sum(
            statement.type == duckdb.StatementType.SELECT for statement in duckdb.extract_statements(block.code)
        )
        assert len(row_counts) >= query_count and all(row_counts), f"{block}: row counts {row_counts}\n{block.code}"
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@parametrize_by_page("sh")
def test_shell_examples_run(blocks, directory):
    for block in blocks:
        run_checked(["sh", "-ec", block.code], directory)
        assert_outputs_exist(block, directory)


@pytest.mark.slow
@parametrize_by_page("python")
def test_python_examples_run(blocks, directory):
    for block in blocks:
        run_checked([sys.executable, "-c", block.code], directory)
        assert_outputs_exist(block, directory)


@pytest.mark.slow
@parametrize_by_page("console")
def test_console_examples_print_their_transcripts(blocks, directory):
    for block in blocks:
        assert block.code.startswith("$ "), f"{block} must start with a shell command"
        for entry in re.split(r"^\$ ", block.code, flags=re.M)[1:]:
            command_line, _, transcript = entry.partition("\n")
            if transcript.startswith(PROMPT):
                assert_repl_transcript(command_line, transcript, directory)
            else:
                assert run_checked(["sh", "-ec", command_line], directory) == transcript
        assert_outputs_exist(block, directory)


@pytest.mark.slow
@parametrize_by_page("toml")
def test_the_job_example_scores_new_samples_with_a_frozen_model(blocks, demo_path, command, tmp_path):
    [block] = blocks
    job_path, store_path = tmp_path / "nightly.toml", tmp_path / "study"
    job_path.write_text(block.code)
    sheet = read_demo_input(demo_path, "samples.tsv").query("tissue != 'tumour'")
    betas = read_demo_input(demo_path, "betas.tsv")
    new_batches = [sheet.iloc[0::6], sheet.iloc[3::6]]
    training_sheet = sheet.drop(pd.concat(new_batches).index)

    def write_batch(directory, name, batch):
        paths = [directory / f"sheets/{name}.csv", directory / f"betas/{name}.tsv.gz"]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        batch.to_csv(paths[0], index=False)
        betas[["probe_id", *batch.sample_id]].to_csv(paths[1], sep="\t", index=False)
        return [str(path) for path in paths]

    for kind, path in zip(("samples", "methylation"), write_batch(tmp_path, "training", training_sheet), strict=True):
        command("ingest", store_path, kind, path)
    command("sql", store_path, "CREATE TABLE model AS FROM fit_field_defects('tissue', 'adjacent', 'normal')")
    model = command("sql", store_path, "FROM model", "--format", "csv").stdout

    def run_job_later():
        """Advance the process's clock past the default `settle_seconds`, since a file's ctime cannot be set."""
        script = (
            "import runpy, time; get_time = time.time; time.time = lambda: get_time() + 61; "
            "runpy.run_module('epiduck', run_name='__main__')"
        )
        return json.loads(run_checked([sys.executable, "-c", script, "run", job_path], tmp_path))

    exports, expected_ids = [], set(training_sheet.sample_id)
    for index, batch in enumerate(new_batches):
        paths = write_batch(tmp_path / "drop", f"batch{index}", batch)
        record = run_job_later()
        assert record["ingested"] == paths and "scores" in record["refreshed"]
        exports.append(pd.read_parquet(tmp_path / "out/scores.parquet").set_index("sample_id"))
        expected_ids |= set(batch.sample_id)
        assert set(exports[-1].index) == expected_ids

    first_scores, scores = exports
    pd.testing.assert_frame_equal(scores.loc[first_scores.index], first_scores)
    assert command("sql", store_path, "FROM model", "--format", "csv").stdout == model
    new_scores = pd.concat(new_batches).join(scores, on="sample_id")
    assert new_scores.score.notna().all() and not new_scores.in_training.any()
    # A fifth of the simulated patients have no defect.
    call_rates = new_scores.groupby("tissue").predicted.mean()
    assert call_rates["adjacent"] > 0.6 and call_rates["normal"] < 0.2
    assert (tmp_path / "out/report.html").stat().st_size
