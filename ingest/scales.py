"""Inference and conversion of the scale of methylation, expression and copy-number values."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import to_floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.assays import convert_beta_to_m
from epiduck.genomics.scales import MAX_LOG_VALUE, SCALES, ScaleEvidence
from epiduck.ingest.options import Options, validate_choice
from epiduck.store.format.parts import Values
from epiduck.store.write.sources import LongSource, Source, WideSource

# Maps (a batch's values, its row offset) to (the output column name, the transformed values).
type ValueTransform = Callable[[NDArray[Any], int], tuple[str, NDArray[Any]]]
# With fewer values than this, their distribution is uninformative.
_MIN_VALUES_FOR_INFERENCE = 200
_M_BOUND = float(convert_beta_to_m(np.ones(1))[0])


def _transform_values[S: Source](
    source: S,
    names: tuple[str, ...],
    transform_values: ValueTransform,
    finish_source: Callable[[], None] = lambda: None,
) -> S:
    """Apply `transform_values` to the columns of `source` that are in `names`, in wide or long format."""

    def iter_blocks(original: WideSource) -> Iterator[tuple[pa.Table, Values]]:
        row_offset = 0
        for keys, values in original.blocks:
            others = {name: block for name, block in values.items() if name not in names}
            yield keys, dict(transform_values(values[name], row_offset) for name in names if name in values) | others
            row_offset += len(keys)
        finish_source()

    def iter_batches(original: LongSource) -> Iterator[pa.Table]:
        row_offset = 0
        for batch in original.batches:
            [old] = (name for name in names if name in batch.column_names)
            new, values = transform_values(to_floats(batch[old]), row_offset)
            yield batch.set_column(batch.column_names.index(old), new, pa.array(values, from_pandas=True))
            row_offset += len(batch)
        finish_source()

    if isinstance(source, WideSource):
        return replace(source, blocks=iter_blocks(source))
    assert isinstance(source, LongSource)
    return replace(source, batches=iter_batches(source))


def apply_methylation_scale[S: Source](
    source: S, options: Options, column_scale: str | None = None, input_by_scale: dict[str, str] | None = None
) -> S:
    """Values as `beta` or `m_value`: by --scale, else by `column_scale`, else inferred from their range.

    `input_by_scale` is shared by the sources of one table, whose inferred scales must agree.
    """
    option_scale = options.scale and options.scale.lower().replace("-", "_").removesuffix("s").removesuffix("_value")
    scale = validate_choice("scale", option_scale, ("beta", "m", "percent")) if option_scale else column_scale
    is_inferred, rows, beyond = scale is None, 0, np.zeros(len(source.samples), bool)

    def transform_values(values: NDArray[Any], row_offset: int) -> tuple[str, NDArray[Any]]:
        nonlocal scale, rows
        if scale is None:
            # A few values out of range are invalid β, which the checks reject. Most M-values are out of range.
            outside = np.count_nonzero((values < 0) | (values > 1))
            scale = "m" if 3 * outside > np.count_nonzero(~np.isnan(values)) and np.nanmin(values) < -0.5 else "beta"
            if input_by_scale is not None and input_by_scale.setdefault(scale, source.name) and len(input_by_scale) > 1:
                raise EpiduckError(
                    f"{input_by_scale['m']} contains M-values, but {input_by_scale['beta']} looks like β values. "
                    "Pass --scale m if all are M-values, or else ingest each scale separately."
                )
        if scale != "m":
            return "beta", values / 100 if scale == "percent" else values
        if is_inferred and values.ndim == 2:
            rows += len(values)
            beyond[:] |= ((values < 0) | (values > 1)).any(axis=0) | (np.count_nonzero(values > 0, axis=0) < 30)
        return "m_value", np.nan_to_num(values, nan=np.nan, posinf=_M_BOUND, neginf=-_M_BOUND)

    def finish_source() -> None:
        if rows and not beyond.all():
            suspect_samples = format_list(np.array(source.samples)[~beyond])
            raise EpiduckError(
                f"{source.name} contains M-values, but those of {suspect_samples} all lie between 0 and 1, like β "
                "values. "
                "Save each scale in a separate file, or pass --scale m."
            )

    return _transform_values(source, ("beta", "m_value"), transform_values, finish_source)


def apply_expression_scale[S: Source](source: S, options: Options) -> S:
    """Set the `scale` attribute of `source`: from --scale, else from its layout, else inferred from all values."""
    option_scale = options.scale and validate_choice(
        "scale", "log" if options.scale == "log2" else options.scale, SCALES
    )
    negative: tuple[int, float] | None = None
    is_like_calls = not option_scale
    evidence, fractions = ScaleEvidence(), _FractionStatistics()
    grouped = not option_scale and not options.decimal

    def transform_values(values: NDArray[Any], row_offset: int) -> tuple[str, NDArray[Any]]:
        nonlocal negative, evidence, grouped, is_like_calls
        grouped = grouped and _is_like_grouped_counts(values)
        # -inf is the logarithm of a zero signal, and is treated as missing.
        values = np.where(np.isneginf(values), np.nan, values) if np.isneginf(values).any() else values
        if negative is None and len(below := np.argwhere(values < 0)):
            negative = row_offset + int(below[0, 0]), float(values[tuple(below[0])])
        evidence += (batch_evidence := ScaleEvidence.from_values(values))
        is_like_calls = is_like_calls and not batch_evidence.fractional and not (np.abs(values) > 2).any()
        if not option_scale:
            fractions.add(values, batch_evidence)
        return "value", values

    def finish_source() -> None:
        if grouped and evidence.fractional and evidence.large and not source.attributes.get("scale"):
            raise EpiduckError(
                f"{source.name} looks like counts with a point as the thousands separator, as in 1.456. "
                "If so, pass --decimal , and otherwise pass --scale linear."
            )
        declared_scale = option_scale or source.attributes.get("scale")
        has_zeros = evidence.values > evidence.negative + evidence.positive
        if is_like_calls and not declared_scale and evidence.negative and has_zeros:
            raise make_discrete_calls_error(source.name)
        scale = validate_choice(
            "scale", declared_scale or evidence.infer_scale(source.name, "Give --scale linear or --scale log."), SCALES
        )
        if not declared_scale and scale != "log" and source.attributes.get("from_arrays"):
            scale = "linear"
        elif not declared_scale and scale == "linear":
            scale = fractions.infer_scale(evidence, source.name)
        if scale == "counts" and negative:
            row, value = negative
            raise EpiduckError(
                f"{source.name}, {source.describe_row(row)}: a count is negative ({value:g}). Check --scale."
            )
        if not declared_scale and (scale != "counts" or evidence.fractional):
            source.attributes["guess"] = (
                f"the scale was inferred to be {scale}. To override it, pass --scale and --replace"
            )
        source.attributes["scale"] = scale

    return _transform_values(source, ("value",), transform_values, finish_source)


def make_discrete_calls_error(name: str) -> EpiduckError:
    return EpiduckError(
        f"{name} looks like discrete copy-number calls from -2 to 2, not expression. "
        "Ingest it as gene-copy-number, or pass --scale log if it is expression."
    )


class _FractionStatistics:
    """Statistics that distinguish estimated counts, which need library-size scaling, from normalised values."""

    def __init__(self) -> None:
        self._small = self._integers = self._halves = 0
        # For each sample of a matrix.
        self._totals: Any = 0.0
        self._logs: Any = 0.0
        self._measured: Any = 0

    def add(self, values: NDArray[Any], batch_evidence: ScaleEvidence) -> None:
        self._totals += np.nansum(values, axis=0)
        if batch_evidence.large and batch_evidence.fractional and not batch_evidence.negative:
            rest = values[(values >= 1) & (values <= MAX_LOG_VALUE)] % 1
            self._small += len(rest)
            self._integers += int(np.count_nonzero(rest == 0))
            self._halves += int(np.count_nonzero(rest == 0.5))
            self._logs += np.nansum(np.log2(values + 1), axis=0)
            self._measured += np.count_nonzero(values == values, axis=0)

    def infer_scale(self, evidence: ScaleEvidence, name: str) -> str:
        zeros = evidence.values - evidence.positive
        if evidence.negative or evidence.values < _MIN_VALUES_FOR_INFERENCE:
            return "linear"
        # A gene that shares no read with another has an integer count. Rounding alone gives equally many halves.
        partly_integral = self._integers > max(self._small / 20, 3 * self._halves, 10)
        if zeros and partly_integral:
            return "counts"
        # TPM and CPM have equal sample totals. In them and in FPKM a rare gene is below 1, where a count would be 0 or
        # 1.
        one_total = np.size(self._totals) > 1 and np.ptp(self._totals) < 0.01 * np.max(self._totals)
        if one_total or evidence.below_one - zeros > 0.15 * evidence.positive:
            return "linear"
        # An array's signals are never 0, and have similar means across samples.
        levels = np.atleast_1d(self._logs / np.maximum(self._measured, 1))[np.atleast_1d(self._measured) >= 1_000]
        if not zeros and not partly_integral and (not len(levels) or np.ptp(levels) < np.log2(1.5)):
            return "linear"
        raise EpiduckError(
            f"{name} may contain estimated counts or normalised values. Pass --scale counts if they are not "
            "scaled by library size, as from Salmon, kallisto, RSEM or tximport, and --scale linear if they are "
            "normalised."
        )


def _is_like_grouped_counts(values: NDArray[Any]) -> bool:
    """Whether the non-zero values lie in [1, 1000), have at most three decimals, and are at least half integers."""
    nonzero = values[~np.isnan(values) & (values != 0)]
    if len(nonzero) and (nonzero.min() < 1 or nonzero.max() >= 1000):
        return False
    return bool(
        (nonzero.round(3) == nonzero).all() and 2 * np.count_nonzero(nonzero.round() == nonzero) >= len(nonzero)
    )
