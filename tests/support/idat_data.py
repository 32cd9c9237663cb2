"""Synthetic arrays: IDAT files and manifests in Illumina's layout, with known β."""

import gzip
import struct

import numpy as np
import pandas as pd

HEADING = "Illumina, Inc.,,,\n[Heading],,,\nDescriptor File Name,made-up.bpm,,\nLoci Count ,0,,\n[Assay],,,\n"


def encode_idat(addresses, means, barcode="200000000001", position="R01C01", beads=None):
    def encode_text(value):
        return bytes([len(value)]) + value.encode()

    fields = {
        1000: struct.pack("<i", len(addresses)),
        102: np.asarray(addresses, "<i4").tobytes(),
        103: np.full(len(addresses), 100, "<u2").tobytes(),
        104: np.asarray(means, "<u2").tobytes(),
        107: np.asarray(np.full(len(addresses), 12) if beads is None else beads, "u1").tobytes(),
        402: encode_text(barcode),
        403: encode_text("BeadChip 8x5"),
        404: encode_text(position),
    }
    offsets = 16 + 10 * len(fields) + np.cumsum([0, *map(len, fields.values())])
    field_table = b"".join(struct.pack("<Hq", code, offset) for code, offset in zip(fields, offsets, strict=False))
    return b"IDAT" + struct.pack("<qi", 3, len(fields)) + field_table + b"".join(fields.values())


def write_pair(directory, name, scan, zipped=False, beads=None):
    """`scan` has the columns address, green and red."""
    directory.mkdir(parents=True, exist_ok=True)
    for colour, column in (("Grn", "green"), ("Red", "red")):
        data = encode_idat(scan["address"], scan[column], *name.split("_")[-2:], beads=beads)
        (directory / f"{name}_{colour}.idat{'.gz' * zipped}").write_bytes(gzip.compress(data, 1) if zipped else data)


def simulate_design(n_probes, seed=0, suffix=""):
    """Probes, of which 28% are of type I as on the 450K, and controls."""
    rng = np.random.default_rng(seed)
    addresses = 10_000_000 + rng.choice(60_000_000, 2 * n_probes + 400, replace=False)
    is_type_i, n_cpg = rng.random(n_probes) < 0.28, rng.integers(0, 5, n_probes)
    names = np.array([f"cg{i:08}" for i in rng.choice(28_000_000, n_probes, replace=False)], object)
    probes = pd.DataFrame(
        {
            "IlmnID": names + suffix,
            "Name": names,
            "AddressA_ID": addresses[:n_probes],
            "AlleleA_ProbeSeq": np.where(is_type_i, "ACA", np.strings.multiply("ACR", n_cpg) + "C"),
            "AddressB_ID": pd.Series(addresses[n_probes:-400], dtype="Int64").where(is_type_i),
            "AlleleB_ProbeSeq": np.where(is_type_i, np.strings.multiply("ACG", n_cpg + 1), ""),
            "Infinium_Design_Type": np.where(is_type_i, "I", "II"),
            "Color_Channel": np.where(is_type_i, rng.choice(["Grn", "Red", "Red"], n_probes), ""),
            "Genome_Build": 37,
            "CHR": rng.integers(1, 23, n_probes),
            "MAPINFO": rng.integers(1, 10**8, n_probes),
        }
    )
    types = ["NEGATIVE"] * 320 + ["NORM_A", "NORM_T", "NORM_C", "NORM_G"] * 20
    return probes, pd.DataFrame({"address": addresses[-400:], "type": types, "colour": "Red", "name": "Control"})


def write_manifest(path, probes, controls):
    listed = controls.to_csv(index=False, header=False)
    path.write_text(f"{HEADING}{probes.to_csv(index=False)}[Controls],,,\n{listed}")
    return path


def simulate_scan(probes, controls, seed):
    """Intensities with a background of about 300 and a red dye 1.4 times as bright, and the true β."""
    rng, n = np.random.default_rng(seed), len(probes)
    beta, total = rng.beta(0.5, 0.5, n), rng.uniform(5_000, 20_000, n)
    methylated, unmethylated = beta * total, (1 - beta) * total
    green, red = ((probes.Color_Channel == colour).to_numpy() for colour in ("Grn", "Red"))
    first = green | red
    parts = [
        (probes.AddressA_ID, np.where(first, unmethylated * green, methylated), unmethylated * ~green),
        (probes.AddressB_ID[first], (methylated * green)[first], (methylated * red)[first]),
        (controls.address, *(6000 * controls.type.str.match(f"NORM_[{bases}]") for bases in ("CG", "AT"))),
    ]
    address, *channels = (
        np.concatenate([np.asarray(values, float) for values in column]) for column in zip(*parts, strict=True)
    )
    green, red = (
        (values + rng.normal(300, 60, len(values)).clip(0)) * gain
        for values, gain in zip(channels, (1, 1.4), strict=True)
    )
    scan = pd.DataFrame({"address": address, "green": green, "red": red}).astype(int).sort_values("address")
    return scan, pd.Series(beta, probes.IlmnID)
