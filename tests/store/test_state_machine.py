"""Random sequences of operations on a store with aliased ids, checked against a plain model."""

import copy
import itertools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support.job_workspace import JobWorkspace
from support.store_files import find_traces, make_betas

from epiduck.api import Store


@dataclass(frozen=True)
class Sample:
    subject_id: str
    sheet_id: str
    # Other spellings, which match the sheet's id by themselves.
    spellings: tuple[str, ...]
    # Only the sheet links this id to the sample.
    array_id: str

    @property
    def ids(self):
        return (self.sheet_id, *self.spellings, self.array_id)


SAMPLES = [
    Sample("DONOR7", "PAT7-T", ("PAT7.T",), "200144450018_R01C01"),
    Sample("DONOR7", "PAT7-N", ("PAT7.N",), "200144450018_R02C01"),
    Sample("DONOR8", "PAT8-T", ("PAT8.T",), "200144450018_R03C01"),
    Sample("TCGA-AA-0001", "TCGA-AA-0001-01", ("TCGA-AA-0001-01A-11D-A10B-05", "TCGA.AA.0001.01B"), "GSM100001"),
    Sample("TCGA-AA-0001", "TCGA-AA-0001-11", ("TCGA-AA-0001-11A",), "GSM100002"),
]
SAMPLE_BY_ID = {name: sample for sample in SAMPLES for name in sample.ids}
QUERIES = {
    "manual_means": "SELECT sample_id, avg(beta) FROM manual GROUP BY ALL",
    "subject_sums": "SELECT subject_id, sum(beta) FROM manual JOIN samples USING (sample_id) GROUP BY ALL",
    "unmatched": "FROM unmatched_samples",
    "sample_ids": "SELECT sample_id, subject_id FROM samples",
}


@dataclass
class Contents:
    """The model of one commit: the subjects whose sheet has arrived, and each table's β by sample id."""

    described_subjects: set = field(default_factory=set)
    betas: dict = field(default_factory=lambda: {"manual": {"control": 0.5}, "methylation": {"control": 0.5}})


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.workspace = JobWorkspace(Path(self.directory.name))
        self.workspace.write_betas("control.tsv", control=0.5)
        # A transaction, as for a job's SQL, installs every function, which takes longer than all other steps.
        self.workspace.edit_job("sql = [", "# sql = [")
        self.store = Store(self.workspace.directory / "study")
        self.store.sql("CREATE VIEW means AS SELECT sample_id, avg(beta) AS mean FROM methylation GROUP BY ALL")
        self.workspace.run_job()
        self.store.ingest("methylation", make_betas("control"), table="manual")
        self.store.sql("".join(f"CREATE VIEW {name} AS {query};" for name, query in QUERIES.items()))
        self.store.materialize(QUERIES)
        self.contents, self.contents_by_commit = Contents(), {}
        self.job_betas, self.withdrawn = {"control": 0.5}, set()
        self.betas_by_sample, self.counter = {sample: [] for sample in SAMPLES}, itertools.count(1001, 2)

    def teardown(self):
        try:
            self.vacuum()
        finally:
            self.store.close()
            self.directory.cleanup()

    def make_beta(self, sample_id):
        """Return a β that is exact in 32 bits, and that no other cell has."""
        self.betas_by_sample[SAMPLE_BY_ID[sample_id]].append(beta := next(self.counter) / 4096)
        return beta

    def get_expected(self, betas):
        return {name: beta for name, beta in betas.items() if SAMPLE_BY_ID.get(name) not in self.withdrawn}

    def list_usable_ids(self, sample):
        return sample.ids if sample.subject_id in self.contents.described_subjects else sample.ids[:-1]

    def list_stored_samples(self):
        measured = {SAMPLE_BY_ID.get(name) for betas in self.contents.betas.values() for name in betas}
        return [
            sample
            for sample in SAMPLES
            if sample not in self.withdrawn
            if sample in measured or sample.subject_id in self.contents.described_subjects
        ]

    @rule(subject_id=st.sampled_from(sorted({sample.subject_id for sample in SAMPLES})))
    def ingest_sheet(self, subject_id):
        rows = [(sample.sheet_id, subject_id, sample.array_id) for sample in SAMPLES if sample.subject_id == subject_id]
        columns = map(list, zip(*rows, strict=True))
        self.store.ingest("samples", dict(zip(("sample_id", "subject_id", "alias"), columns, strict=True)))
        self.contents.described_subjects.add(subject_id)

    @rule(data=st.data(), samples=st.lists(st.sampled_from(SAMPLES), min_size=1, max_size=3, unique=True))
    def ingest_or_replace(self, data, samples):
        sample_ids = [data.draw(st.sampled_from(self.list_usable_ids(sample))) for sample in samples]
        betas = {name: self.make_beta(name) for name in sample_ids}
        is_replacement = not self.contents.betas["manual"].keys().isdisjoint(betas)
        self.store.ingest("methylation", make_betas(**betas), table="manual", replace=is_replacement)
        self.contents.betas["manual"] |= betas

    @rule(sample_id=st.sampled_from([name for sample in SAMPLES for name in sample.ids[:-1]]))
    def run_job(self, sample_id):
        self.job_betas[sample_id] = self.make_beta(sample_id)
        self.workspace.write_betas(f"{sample_id}.tsv", **{sample_id: self.job_betas[sample_id]})
        self.workspace.run_job()
        self.contents.betas["methylation"] = dict(self.job_betas)
        assert self.workspace.read_means() == self.get_expected(self.job_betas)

    @rule()
    def materialize(self):
        self.store.materialize()
        assert self.store.synchronizer.fresh == {"means", *QUERIES}

    @precondition(lambda self: self.list_stored_samples())
    @rule(data=st.data(), whole_subject=st.booleans())
    def withdraw(self, data, whole_subject):
        sample = data.draw(st.sampled_from(self.list_stored_samples()))
        if whole_subject and sample.subject_id in self.contents.described_subjects:
            self.store.withdraw(sample.subject_id, subject=True)
            self.withdrawn |= {other for other in SAMPLES if other.subject_id == sample.subject_id}
        else:
            self.store.withdraw(data.draw(st.sampled_from(self.list_usable_ids(sample))))
            self.withdrawn.add(sample)

    @precondition(lambda self: len(self.contents_by_commit) > 1)
    @rule(data=st.data())
    def restore(self, data):
        commit = data.draw(st.sampled_from(sorted(self.contents_by_commit)))
        self.store.restore(commit)
        self.contents = copy.deepcopy(self.contents_by_commit[commit])

    @rule()
    def vacuum(self):
        retained_commits = {*self.store.vacuum().retained_commits, self.store.manifest.commit}
        self.contents_by_commit = {
            key: value for key, value in self.contents_by_commit.items() if key in retained_commits
        }
        traces = [str(trace) for sample in self.withdrawn for trace in (*sample.ids, *self.betas_by_sample[sample])]
        assert not find_traces(self.store.root, traces)
        assert self.store.check() == []

    @rule()
    def reopen(self):
        self.store.close()
        self.store = Store(self.store.root)

    @invariant()
    def matches_the_model(self):
        def fetch_rows(query):
            return sorted(self.store.sql(query).fetchall())

        for view, table in (("manual_means", "manual"), ("means", "methylation")):
            assert dict(fetch_rows(f"FROM {view}")) == self.get_expected(self.contents.betas[table])
        for view, query in QUERIES.items():
            assert fetch_rows(f"FROM {view}") == fetch_rows(query), view
        listed_samples = {SAMPLE_BY_ID.get(name) for name, _ in fetch_rows("FROM sample_ids")}
        assert listed_samples == {None, *self.list_stored_samples()}
        self.contents_by_commit[self.store.manifest.commit] = copy.deepcopy(self.contents)


@pytest.mark.slow
def test_random_operations_match_the_model():
    # Shrinking would take minutes, and the sequences are short.
    options = settings(
        max_examples=9,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(StoreMachine), settings=options)
