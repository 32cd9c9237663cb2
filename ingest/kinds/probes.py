"""Probe annotation. An array's controls are stored in a separate table."""

from collections.abc import Iterator

from epiduck.common.messages import notify
from epiduck.ingest.formats.manifests import read_manifest
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.store.format.manifest import make_entry_key
from epiduck.store.write.sources import LongSource


def get_controls_table_name(probes_table: str) -> str:
    return f"{probes_table}_controls"


def read_probes(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    name = request.table or "probes"
    for input_file in inputs:
        manifest = read_manifest(input_file, request.options)
        if (probes := manifest.probes) is not None:
            if "snp_pos" in probes.column_names and {"chrom", "pos"} <= {*probes.column_names}:
                if len(inputs) > 1 or request.change.get_entry(make_entry_key(name)):
                    probes = probes.drop_columns(["chrom", "pos"])
                else:
                    notify(
                        f"{input_file.name} gives the position of the genotype-reporting base, which may be 2 bp from "
                        "the "
                        "CpG."
                    )
            yield ReaderOutput(
                "probes", LongSource(name=input_file.name, batches=[probes], describe_row=manifest.describe_row)
            )
        if manifest.controls is not None:
            yield ReaderOutput(
                "table", LongSource(name=input_file.name, batches=[manifest.controls]), get_controls_table_name(name)
            )
