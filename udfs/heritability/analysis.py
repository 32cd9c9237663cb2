"""The steps of the family study. Each takes the previous step's output or a saved result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, decode_notes, find_distinct_rows, make_contiguous, to_arrow, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.design import Cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.pedigrees import Pedigree, read_ids
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.heritability import circuit, em, fitting
from epiduck.udfs.heritability.association import PedigreeOutcomes
from epiduck.udfs.heritability.inputs import (
    MASK_NOTES,
    MASKED,
    SamplesByPerson,
    compute_mask_codes,
    get_probe_ids,
    lookup_probe_rows,
    match_typed_people,
    select_probes,
)
from epiduck.udfs.heritability.shared_effects import NO_EXPLANATION, SharedEffects, is_batch

_MENDELIAN_COLUMNS = [f"{name}_mendel" for name in fitting.PARAMETERS]
# The approximate number of values per block, which takes a fraction of a second to fit.
_BLOCK_CELLS = 2**18


@dataclass(frozen=True)
class FamilyStudy:
    pedigree: Pedigree
    typed: SamplesByPerson
    source: Matrix
    method: str
    frequency: float

    @classmethod
    def from_tables(
        cls, pedigree: pa.Table, sheet: pa.Table, source: Matrix, method: str, frequency: float
    ) -> FamilyStudy:
        families = Pedigree.from_table(pedigree)
        typed = match_typed_people(families, sheet, source)
        return cls(families, typed, typed.cohort.select_samples(source), method, frequency)

    def _build_circuit(self, people: Sequence[int]) -> circuit.Circuit:
        trim_to = self.typed.person_indices if self.method == "paper" else None
        return circuit.build_mendelian_circuit(self.pedigree.families, people, self.frequency, trim_to)

    def fit_marks(self, source: Matrix, min_sd: float) -> dict[str, Any]:
        """Fit the three models to each probe, with a `note` where a fit fails."""
        mendelian, typed = self._build_circuit(self.typed.person_indices), self.typed
        is_paper = self.method == "paper"
        fit = partial(fitting.fit_models, mendelian=mendelian, frequency=self.frequency, min_sd=min_sd, paper=is_paper)
        shared = SharedEffects.from_samples(self.pedigree, typed, fit)

        def fit_block(_: slice, block: Floats) -> Floats:
            m_values = typed.average_replicates(block)
            estimates = fit(m_values)
            if is_paper:
                return np.column_stack([estimates, np.tile(NO_EXPLANATION, (len(estimates), 1))])
            fits = dict(zip(fitting.COLUMNS, estimates.T, strict=True))
            parameters = np.column_stack([fits[name] for name in _MENDELIAN_COLUMNS])
            floor = fitting.bound_min_sd(min_sd, fits["sd_null"])
            explanations = shared.explain_marks(m_values, parameters, fits["ll_mendel"], fits["ll_mix"], floor)
            return np.column_stack([estimates, explanations])

        block_rows = min(max(_BLOCK_CELLS // max(len(typed.person_indices), len(mendelian.scales) // 3), 8), 2048)
        estimates = source.apply(fit_block, "m_value", label="Fitting marks", block_rows=block_rows)
        fits = dict(zip((*fitting.COLUMNS, "explanation", "ll_shared", "max_delta_l"), estimates.T, strict=True))
        notes = [None, *(f"better explained by {name}" for name in shared.names)]
        delta_l = fits["ll_mendel"] - np.where(fits["explanation"] > 0, fits["ll_shared"], fits["ll_mix"])
        return {
            **fits,
            "probe_id": make_contiguous(source.keys["probe_id"]),
            "delta_l": np.minimum(delta_l, fits["max_delta_l"]),
            "explained_by": decode_notes(fits["explanation"], [None, *shared.names]),
            "note": join_notes(decode_notes(fits["code"], fitting.REASONS), decode_notes(fits["explanation"], notes)),
        }

    def select_top_marks(
        self, saved: pa.Table | None, probes: pa.Table | None, snp_bp: int, min_sd: float, top: int
    ) -> tuple[FamilyStudy, pa.Table]:
        """Return the study with the marks' fit settings, and the `top` unmasked marks in rank order.

        `probes` is None for no mask. Saved marks that lack parameters only select the probes to fit.
        """
        fitted = saved is not None and all(has_column(saved, name) for name in _MENDELIAN_COLUMNS)
        source, absent = select_probes(self.source, None, saved)
        if absent:
            notify(
                f"{len(absent):,} of the marks are not in {source.name} and were excluded: {format_list(absent, 4)}."
            )
        ids = make_contiguous(source.keys["probe_id"])
        codes = np.zeros(len(ids), np.int64) if probes is None else compute_mask_codes(ids, probes, snp_bp)
        if saved is not None:
            if len(get_probe_ids(saved).unique()) < len(saved) and fitted:
                raise EpiduckError("marks has more than one row for a probe_id; keep one fit per probe.")
            saved = lookup_probe_rows(ids, saved, "marks")
            if probes is not None and has_column(saved, "masked"):
                saved_codes = to_floats(get_column(saved, "masked"))
                codes = np.where(np.isnan(saved_codes), codes, saved_codes).astype(np.int64)
        is_unmasked = ~np.isin(codes, (1, 2))
        if saved is not None and fitted:
            saved = saved.filter(is_unmasked)
            fits = {name: to_floats(get_column(saved, name)) for name in _MENDELIAN_COLUMNS}
            fits["delta_l"] = (
                to_floats(get_column(saved, "delta_l")) if has_column(saved, "delta_l") else np.zeros(len(saved))
            )
            is_explained = has_column(saved, "explained_by")
            fits["explained_by"] = get_column(saved, "explained_by") if is_explained else pa.nulls(len(saved))
            method, frequency = (
                _get_saved_setting(saved, "method", self.method),
                _get_saved_setting(saved, "allele_frequency", self.frequency),
            )
            study = replace(self, method=method, frequency=float(frequency))
        else:
            study, fits = self, self.fit_marks(source.take_features(is_unmasked), min_sd)
        ids, parameters = ids.filter(is_unmasked), np.column_stack([fits[name] for name in _MENDELIAN_COLUMNS])
        if (parameters[:, 1::2] <= 0).any():
            raise EpiduckError("marks has an sd0_mendel or sd1_mendel that is not positive.")
        is_ranked = np.isfinite(parameters).all(axis=1) & ~is_batch(fits["explained_by"])
        rank = rank_marks(ids, np.where(is_ranked, fits["delta_l"], np.nan))
        table = {name: fits[name] for name in ("delta_l", *_MENDELIAN_COLUMNS)}
        table |= {"probe_id": ids, "rank": rank, "note": decode_notes(codes[is_unmasked], MASK_NOTES)}
        return study, pa.table(table).filter(rank <= top).sort_by("rank")

    def compute_carrier_probabilities(self, marks: pa.Table) -> Floats:
        """Return carrier probabilities, marks by all people in the pedigree."""
        source = self.source.take_features(np.asarray(pc.is_in(self.source.keys["probe_id"], get_probe_ids(marks))))
        mark_indices = pc.index_in(source.keys["probe_id"], get_probe_ids(marks)).to_numpy()
        parameters = np.column_stack([to_floats(marks[name]) for name in _MENDELIAN_COLUMNS])[mark_indices]
        person_count, typed = len(self.pedigree.ids), self.typed
        full_circuit = self._build_circuit(range(person_count))

        def compute_block(rows: slice, m_values: Floats) -> Floats:
            log_ratios = np.zeros((len(m_values), person_count))
            log_ratios[:, typed.person_indices] = fitting.compute_log_densities(
                typed.average_replicates(m_values), parameters[rows]
            )[1]
            return em.evaluate_circuit(full_circuit, log_ratios)[1]

        probabilities = source.apply(compute_block, "m_value", label="Carrier probabilities", block_rows=256)[
            np.argsort(mark_indices)
        ]
        if self.method == "paper":
            fitting.impute_trimmed(self.pedigree, set(typed.person_indices), probabilities)
        return np.asarray(probabilities)

    def parse_saved_carriers(self, saved: pa.Table) -> tuple[pa.Table, Floats]:
        """Parse a result of carrier_probabilities() into marks and a matrix, with NaN for absent people."""
        ids, mark = find_distinct_rows(pa.table({"probe_id": get_probe_ids(saved, "carriers")}))
        keys = {name: get_column(saved, name, "carriers").cast(pa.string()) for name in ("family_id", "individual_id")}
        distinct_people, person_indices = find_distinct_rows(pa.table(keys))
        index_by_person = {pair: person for person, pair in enumerate(self.pedigree.ids)}
        pairs = list(
            zip(read_ids(distinct_people, "family_id"), read_ids(distinct_people, "individual_id"), strict=True)
        )
        for family, person in [pair for pair in pairs if pair not in index_by_person][:1]:
            raise EpiduckError(f"carriers has {person} of family {family}, who is not in the pedigree.")
        probabilities = np.full((len(ids), len(index_by_person)), np.nan)
        cells = mark, np.array([index_by_person[pair] for pair in pairs], np.int64)[person_indices]
        if len(np.unique(np.ravel_multi_index(cells, probabilities.shape))) < len(saved):
            raise EpiduckError("carriers has more than one row for a probe and person; remove the duplicates.")
        probabilities[cells] = to_floats(get_column(saved, "probability", "carriers"))
        first = saved.take(np.unique(mark, return_index=True)[1])
        delta_l = to_floats(get_column(first, "delta_l")) if has_column(first, "delta_l") else np.full(len(ids), np.nan)
        note = (
            get_column(first, "note").cast(pa.string())
            if has_column(first, "note")
            else pa.nulls(len(ids), pa.string())
        )
        rank = rank_marks(get_probe_ids(ids), np.nan_to_num(delta_l))
        marks = pa.table({"probe_id": ids["probe_id"], "delta_l": delta_l, "rank": rank, "note": note})
        return marks.sort_by("rank"), probabilities[np.argsort(rank)]

    def _build_covariates(self, names: Sequence[str]) -> Floats:
        """Return people by terms, from the pedigree's columns or else, for typed people, the sheet's."""
        first_sample = np.full(len(self.pedigree.ids), -1)
        first_sample[self.typed.person_indices] = self.typed.starts
        sheet = self.typed.cohort.sheet.take(pa.array(first_sample, mask=first_sample < 0))
        table = self.pedigree.table
        for name in sheet.column_names:
            table = table if has_column(table, name) else table.append_column(name, sheet[name])
        return Cohort([person for _, person in self.pedigree.ids], table).build_covariates(names)[1]

    def build_outcomes(self, covariates: Sequence[str], typed_only: bool) -> PedigreeOutcomes:
        return PedigreeOutcomes(
            self.pedigree, self.typed.person_indices, self._build_covariates(covariates), typed_only
        )

    def compute_logliks(self, source: Matrix, parameters: Sequence[float]) -> Floats:
        """Return log-likelihoods at `parameters`, probes by families."""
        typed, trim_to = self.typed, self.typed.person_indices if self.method == "paper" else None
        circuits = []
        for family in self.pedigree.families:
            in_family = np.isin(typed.person_indices, list(family.genome))
            circuits.append(
                (
                    in_family,
                    circuit.build_mendelian_circuit(
                        [family], np.compress(in_family, typed.person_indices).tolist(), self.frequency, trim_to
                    ),
                )
            )

        def compute_block(_: slice, m_values: Floats) -> Floats:
            base, ratios = fitting.compute_log_densities(typed.average_replicates(m_values), np.array([parameters]))
            family_logliks = [
                base[:, in_family].sum(axis=1) + em.evaluate_circuit(program, ratios[:, in_family])[0]
                for in_family, program in circuits
            ]
            return np.column_stack(family_logliks)

        return source.apply(compute_block, "m_value", label="Likelihoods")


def rank_marks(ids: pa.Array, delta_l: Floats) -> Floats:
    """Rank by descending Δl from 1, breaking ties by probe_id. NaN has rank NaN."""
    order = pc.sort_indices(pa.table({"d": to_arrow(delta_l), "id": ids}), [("d", "descending"), ("id", "ascending")])
    return np.where(np.isnan(delta_l), np.nan, np.argsort(order.to_numpy()) + 1)


def build_mask_columns(ids: pa.Array, probes: pa.Table | None, snp_bp: int) -> tuple[pa.Array, pa.Array]:
    """Return the `masked` column (NULL where unknown) and its notes."""
    codes = np.zeros(len(ids), np.int64) if probes is None else compute_mask_codes(ids, probes, snp_bp)
    return pa.array(MASKED).take(codes), decode_notes(codes, MASK_NOTES)


def join_notes(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.coalesce(pc.binary_join_element_wise(first, second, "; "), first, second)


def _get_saved_setting(saved: pa.Table, name: str, default: Any) -> Any:
    values = get_column(saved, name).unique().drop_null().to_pylist() if has_column(saved, name) else []
    if len(values) > 1:
        raise EpiduckError(f"marks has more than one {name}: {format_list(values)}; filter it to one.")
    return values[0] if values else default
