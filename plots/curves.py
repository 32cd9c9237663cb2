"""ROC and survival curves, from the same SQL functions that users call."""

from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from epiduck.common.messages import EpiduckError
from epiduck.plots import style


def _aggregate_by_group(data: style.FigureData, aggregates: str) -> list[tuple[str, str, pd.Series]]:
    key = '"group", ' * ("group" in data.frame)
    results = data.rows.query("_drawn", f"SELECT {key}{aggregates} FROM _drawn GROUP BY ALL").to_dicts()
    return [(name, colour, rows.iloc[0]) for name, colour, rows in style.iter_groups(pd.DataFrame(results))]


def draw_roc(data: style.FigureData) -> Figure:
    figure, axes = style.create_single_panel(height=style.COLUMN_WIDTH)
    axes.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.6, linestyle="--")
    results = _aggregate_by_group(data, "auc(score, is_case) AS area, roc_curve(score, is_case) AS curve")
    if not (drawable := [group_result for group_result in results if group_result[2]["area"]["auc"] is not None]):
        raise EpiduckError("A ROC curve needs scores for both cases and controls.")
    for name, colour, result in drawable:
        curve, area = pd.DataFrame(result["curve"]), result["area"]
        interval = f" (95% CI {area['ci_low']:.2f}–{area['ci_high']:.2f})" if area["ci_low"] is not None else ""
        label = f"{name}: " * bool(name) + f"AUC {area['auc']:.2f}{interval}"
        axes.plot(1 - curve.specificity, curve.sensitivity, color=colour, gid=label, clip_on=False)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.01), aspect="equal")
    style.add_legend(axes, loc="lower right")
    return figure


def draw_kaplan_meier(data: style.FigureData) -> Figure:
    if "subject_id" in data.frame:
        rows = data.rows.filter('"time" NOTNULL AND event NOTNULL').distinct()
        data = replace(data, frame=rows.df(), rows=rows)
        if len(repeated := data.frame.subject_id[data.frame.subject_id.duplicated()].dropna()):
            raise EpiduckError(f"The subject {repeated.iloc[0]} has rows that differ. Select from the view subjects.")
    frame = data.select_finite_rows("time", "event")
    results = [
        group_result
        for group_result in _aggregate_by_group(data, 'kaplan_meier("time", event) AS fit')
        if group_result[2]["fit"]["n"]
    ]
    figure = style.create_figure(style.COLUMN_WIDTH + 0.6, 2.9 + 0.15 * len(results))
    axes, at_risk = figure.subplots(2, sharex=True, height_ratios=[2.4, 0.15 * len(results)])
    axes.set(xlim=(0, 1.03 * frame.time.max() or 1), ylim=(0, 1.02), ylabel="Survival probability")
    ticks = [tick for tick in axes.get_xticks() if tick <= frame.time.max()]
    for row, (name, colour, result) in enumerate(results):
        curve = pd.DataFrame(result["fit"]["curve"]).astype(float)
        axes.step([0, *curve.time], [1, *curve.survival], where="post", color=colour, gid=name)
        if len(results) <= 2:
            axes.fill_between(
                curve.time, curve.ci_low, curve.ci_high, step="post", color=colour, alpha=0.15, linewidth=0
            )
        censored = curve[curve.n_censored > 0]
        axes.plot(censored.time, censored.survival, "|", color=colour, markersize=4, markeredgewidth=0.7)
        for tick, count in zip(ticks, np.append(curve.n_at_risk, 0)[np.searchsorted(curve.time, ticks)], strict=True):
            at_risk.text(tick, row, f"{count:,.0f}", ha="center", va="center", color=colour)
    if len(results) > 1:
        [(p,)] = data.rows.query(
            "_drawn", 'SELECT log_rank_test("time", event, "group").p_value FROM _drawn'
        ).fetchall()
        axes.set_title("" if p is None else f"Log-rank p = {p:.2g}")
    style.add_legend(axes, loc="best")
    axes.tick_params(labelbottom=True)
    axes.set_xlabel(data.labels["time"].replace("_", " ").capitalize())
    at_risk.set_yticks(range(len(results)), [name or "all" for name, *_ in results])
    at_risk.set(ylim=(len(results) - 0.5, -0.5), frame_on=False)
    at_risk.set_title("Number at risk", fontsize="medium")
    at_risk.tick_params(length=0, labelbottom=False, pad=12)
    return figure
