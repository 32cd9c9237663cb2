"""The ingest pipeline: dispatch inputs to readers, validate their rows, and write them in one commit."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import report_progress
from epiduck.genomics.assays import ASSAYS
from epiduck.ingest.checks import check_source
from epiduck.ingest.formats.gdc import apply_gdc_metadata
from epiduck.ingest.inputs import EmptyInputError, Input, gather_inputs
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.readers import Reader, get_readers
from epiduck.ingest.rejections import check_rejected_count, record_rejected_rows
from epiduck.store.format.schemas import KINDS, ROW_KINDS
from epiduck.store.format.transactions import Transaction, begin_transaction, create_store
from epiduck.store.samples.registry import SampleRegistry
from epiduck.store.write.accounting import RowLedger
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.row_writer import write_rows
from epiduck.store.write.sources import LongSource, Source, WideSource, WriteSummary
lazy from epiduck.ingest.kinds.pedigree import check_ancestry_cycles
lazy from epiduck.ingest.kinds.study import StudyFile, list_study_files


def ingest(
    root: Path, kind: str, inputs: Any, *, table: str | None = None, replace: bool = False, **options: Any
) -> list[WriteSummary]:
    """Read files, directories, patterns, data frames or Arrow tables into the store at `root`, in one commit.

    The store is created if it does not exist. `options` are the fields of `Options`.
    """
    arguments = {"kind": kind, "table": table, "replace": replace or None, **options}
    recorded = {name: _serialize_option(value) for name, value in arguments.items() if value is not None}
    # Validate the arguments before creating a store or waiting for its lock.
    _normalise_kind(kind)
    Options.from_dict(options)
    input_files = gather_inputs(inputs)
    # A job isolates an empty file by itself, and must not take it for a correction that removes its samples.
    for input_file in input_files:
        input_file.may_be_empty = len(input_files) > 1
    create_store(root)
    with begin_transaction(root, "ingest", recorded) as change:
        return ingest_into(change, kind, input_files, table=table, replace=replace, **options)


def ingest_into(
    change: Transaction, kind: str, inputs: Any, *, table: str | None = None, replace: bool = False, **options: Any
) -> list[WriteSummary]:
    """Like `ingest`, but within a transaction that the caller commits. On failure, its updates are restored."""
    request = IngestRequest(_normalise_kind(kind), table, Options.from_dict(options), change)
    input_files = gather_inputs(inputs)
    if request.kind == "study":
        return _ingest_study(change, list_study_files(input_files, table, options), replace)
    if request.options.sample:
        for input_file in input_files:
            input_file.sample, input_file.has_explicit_sample = request.options.sample, True
    for input_file in input_files:
        input_file.header_by_column = request.options.header_by_column
    previous_updates = dict(change.updates)
    hashing = ThreadPoolExecutor(1, "epiduck-hash")
    try:
        consulted = [Input(str(path), path) for path in vars(request.options).values() if _is_small_file(path)]
        digests = {input_file.name: hashing.submit(input_file.compute_digest) for input_file in input_files + consulted}
        input_by_name = {input_file.name: input_file for input_file in input_files}
        tables: dict[tuple[str, str], list[Source]] = defaultdict(list)
        data, sheets = apply_gdc_metadata(input_files, request.kind, request.options)
        for output in [*sheets, *_read_outputs(data, request)]:
            name = output.table or (table if output.kind == request.kind else None) or output.kind
            if output.kind == request.kind and output.source.name in input_by_name:
                name += input_by_name[output.source.name].table_suffix
            tables[output.kind, name].append(check_source(output.kind, output.source, request.options))
        outcomes = [
            _write_table(change, *key, sources, input_by_name, digests, replace) for key, sources in tables.items()
        ]
        record_rejected_rows(change, [(name, source) for (_, name), sources in tables.items() for source in sources])
        _report_inferences([source for sources in tables.values() for source in sources])
        _report_unmatched(change, outcomes)
        change.inputs += [{"name": name, "sha256": digest.result()} for name, digest in digests.items()]
    except BaseException:
        change.updates = previous_updates
        raise
    finally:
        hashing.shutdown(wait=False, cancel_futures=True)
    return outcomes


def _ingest_study(change: Transaction, files: list[StudyFile], replace: bool) -> list[WriteSummary]:
    previous_updates = dict(change.updates)
    try:
        return [
            summary
            for file in files
            for summary in ingest_into(
                change, file.kind, file.inputs, table=file.table, replace=replace, **file.options
            )
        ]
    except BaseException:
        change.updates = previous_updates
        raise


def _normalise_kind(kind: str) -> str:
    if kind.lower().replace("_", "-") not in KINDS:
        raise EpiduckError(f"There is no kind {kind!r}. The kinds are: {format_list(KINDS, 20)}.")
    return kind.lower().replace("-", "_")


def _serialize_option(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return {str(name): str(item) for name, item in value.items()} if isinstance(value, dict) else [*map(str, value)]
    return (
        value if isinstance(value, str | int | float) else str(value) if isinstance(value, Path) else repr(type(value))
    )


def _is_small_file(option: Any) -> bool:
    """Sheets and manifests belong in the provenance. A reference genome would take longer to hash than to use."""
    return isinstance(option, Path) and option.is_file() and option.stat().st_size < 2**29


def _read_outputs(inputs: list[Input], request: IngestRequest) -> list[ReaderOutput]:
    """Run the readers, without the inputs that they find to be empty."""
    while True:
        try:
            return list(_run_readers(inputs, request))
        except EmptyInputError as error:
            remaining = [item for item in inputs if item.name != error.name or not item.may_be_empty]
            if len(remaining) in (0, len(inputs)):
                raise
            notify(f"Skipped an empty file: {error}")
            inputs = remaining


def _run_readers(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    readers = get_readers(request.kind)
    inputs_by_reader: dict[Reader | None, list[Input]] = defaultdict(list)
    for input_file in inputs:
        inputs_by_reader[
            next((reader for reader in readers if not reader.accepts or reader.accepts(input_file)), None)
        ].append(input_file)
    if unknown := inputs_by_reader.pop(None, []):
        names = format_list(input_file.name for input_file in unknown)
        if not inputs_by_reader or not all(input_file.from_directory for input_file in unknown):
            raise EpiduckError(f"{names}: not in a format of the kind {request.kind}. Check the kind.")
        notify(f"Skipped files that are not in a format of the kind {request.kind}: {names}.")
    for reader, reader_inputs in inputs_by_reader.items():
        assert reader
        yield from reader.read(reader_inputs, request)


def _write_table(
    change: Transaction,
    kind: str,
    name: str,
    sources: list[Source],
    input_by_name: dict[str, Input],
    digests: dict[str, Future[str | None]],
    replace: bool,
) -> WriteSummary:
    def collect_ledger(source: Source) -> None:
        if input_file := input_by_name.get(source.name):
            source.ledger.merge(input_file.ledger)
            input_file.ledger = RowLedger()
        check_rejected_count(source)

    def iter_sources() -> Iterator[Source]:
        empty_count = 0
        try:
            for index, source in enumerate(sources):
                report_progress(f"Reading {name}", index, len(sources))
                if not _peek_rows(source):
                    collect_ledger(source)
                    reasons = format_list(f"{reason}: {count:,}" for reason, count in source.ledger.skipped.items())
                    error = EmptyInputError(source.name, f" to store (skipped {reasons})" * bool(source.ledger.skipped))
                    empty_count += 1
                    input_file = input_by_name.get(source.name)
                    if empty_count == len(sources) or not input_file or not input_file.may_be_empty:
                        raise error
                    notify(f"Skipped an empty file: {error}")
                    continue
                yield source
                collect_ledger(source)
                if source.sha256 is None and source.name in digests:
                    source.sha256 = digests[source.name].result()
        finally:
            report_progress(f"Reading {name}", len(sources), len(sources))

    if kind in ASSAYS:
        outcome = write_assay(change, name, ASSAYS[kind], iter_sources(), replace)
    else:
        outcome = write_rows(change, name, ROW_KINDS[kind], cast(Iterator[LongSource], iter_sources()), replace)
    for source in sources:
        outcome.add_ledger(source.ledger, len(source.samples) if isinstance(source, WideSource) else 1)
    if kind == "pedigree":
        check_ancestry_cycles(change, name, format_list((source.name for source in sources), 3))
    return outcome


def _peek_rows(source: Source) -> bool:
    """Read `source` up to its first row, and return whether it has a row or names a sample that has none."""
    consumed: list[Any] = []
    try:
        if isinstance(source, WideSource):
            blocks = iter(source.blocks)
            consumed += islice((block for block in blocks if len(block[0])), 1)
            # An exhausted iterator releases its list, so a source does not retain its first block.
            source.blocks = chain(iter(consumed), blocks)
            return bool(consumed)
        assert isinstance(source, LongSource)
        batches = iter(source.batches)
        for batch in batches:
            consumed[:] = [batch]
            if len(batch):
                break
    except EmptyInputError as error:
        if error.name != source.name:
            raise
        return False
    source.batches = chain(iter(consumed), batches)
    return bool(consumed and (len(consumed[0]) or source.samples))


def _report_inferences(sources: list[Source]) -> None:
    """Report inferred attributes, once for all files."""
    for guess in {source.attributes.get("guess") for source in sources} - {None}:
        notify(
            format_list((source.name for source in sources if source.attributes.get("guess") == guess), 2)
            + f": {guess}."
        )


def _report_unmatched(change: Transaction, outcomes: list[WriteSummary]) -> None:
    """Report the samples that no sheet describes, if this ingest added them or added a sheet."""
    entries = {**change.base.entries, **change.updates}
    samples = SampleRegistry(filter(None, entries.values()), change.locate_file)
    if not samples.sheet.parts and not samples.subjects.parts:
        return
    new_sheet = any(outcome.table in (samples.sheet.name, samples.subjects.name) for outcome in outcomes)
    candidates = (
        samples.measured if new_sheet else samples.measured & {name for outcome in outcomes for name in outcome.added}
    )
    if unmatched := [name for name in samples.list_undescribed_samples() if name in candidates]:
        notify(
            f"{len(unmatched):,} of {len(candidates):,} samples match no row of the sheet: "
            f"{format_list(unmatched, 4)}. "
            "`FROM unmatched_samples` lists them."
        )
