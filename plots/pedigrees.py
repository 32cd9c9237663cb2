"""Family trees: squares for men, circles for women, diamonds where the sex is unknown."""

from collections import defaultdict
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.optimize import isotonic_regression

from epiduck.common.messages import EpiduckError
from epiduck.plots import style

type Parents = dict[str, tuple[str, ...]]
MAX_FAMILY_SIZE = 300
_SHADES = colormaps["Blues"]
_SHAPES = {"male": "s", "female": "o"}


def draw_pedigree(data: style.FigureData) -> Figure:
    frame = data.frame
    if frame.duplicated(["family_id", "individual_id"]).any():
        raise EpiduckError("The query lists a person more than once. Filter it to one probe_id.")
    families = frame.groupby("family_id")
    if families.size().max() > MAX_FAMILY_SIZE:
        raise EpiduckError(f"A family has more than {MAX_FAMILY_SIZE} members, the maximum to draw. Select a branch.")
    figure, panels = style.create_panels(len(families), 1, 2.1)
    probes = "".join(f", {probe}" for probe in frame.get("probe_id", pd.Series()).dropna().unique())
    for axes, (family, people) in zip(panels, families, strict=True):
        _draw_family(axes, people.set_index("individual_id"))
        axes.set_title(f"Family {family}{probes}")
    keys = {"Male": "s", "Female": "o"} | ({} if frame.sex.isin(_SHAPES).all() else {"Sex unknown": "D"})
    marks = [Line2D([], [], marker=shape, linestyle="", color=style.BLACK, fillstyle="none") for shape in keys.values()]
    marks.append(Line2D([], [], marker="o", linestyle="", color=style.RED, fillstyle="none", markeredgewidth=1.8))
    figure.legend(marks, [*keys, "Affected"], loc="outside lower center", ncols=4)
    if "probability" in frame:
        shrink = min(0.8, 1.4 / len(families))
        figure.colorbar(ScalarMappable(cmap=_SHADES), ax=panels, label="Carrier probability", shrink=shrink, pad=0.02)
    return figure


def _draw_family(axes: Axes, people: pd.DataFrame) -> None:
    parents: Parents = {
        person: tuple(member for member in (row.father_id, row.mother_id) if pd.notna(member))
        for person, row in people.iterrows()
    }
    # A parent who has no row is still drawn, because it connects the children.
    parents |= {parent: () for couple in parents.values() for parent in couple if parent not in parents}
    generation = _assign_generations(parents)
    x = _compute_x_positions(parents, generation)
    sibships = defaultdict(list)
    for person, couple in parents.items():
        sibships[couple].append(person)
    sibships.pop((), None)
    line: dict[str, Any] = {"color": style.BLACK, "linewidth": 0.6, "zorder": 1}
    for sibship_index, (couple, children) in enumerate(
        sorted(sibships.items(), key=lambda member: (generation[member[0][0]], x[member[0][0]]))
    ):
        xs, ys = [x[member] for member in couple], [generation[member] for member in couple]
        middle, level = float(np.mean(xs)), float(max(ys))
        between = any(generation[member] == level and min(xs) < x[member] < max(xs) for member in parents)
        # The line of a couple who are not adjacent is raised above the people between them.
        lift = 0.22 * between
        axes.plot([xs[0], xs[0], xs[-1], xs[-1]], [ys[0], level - lift, level - lift, ys[-1]], **line)
        middle = max(xs) - 0.5 if between else middle
        # Neighbouring sibships are drawn at different heights, so that their lines do not merge.
        bar = min(generation[child] for child in children) - 0.32 - 0.09 * (sibship_index % 2)
        span = [middle, *(x[child] for child in children)]
        axes.plot([middle, middle, min(span), max(span)], [level - lift, bar, bar, bar], **line)
        axes.vlines([x[child] for child in children], bar, [generation[child] for child in children], **line)
    width = max(x.values()) - min(x.values()) + 1
    size = float(np.clip(300 / width, 3, 12))
    for person, row in people.reindex(list(parents)).iterrows():
        affected, shape = str(row.get("affected")) in ("True", "1.0"), _SHAPES.get(row.sex, "D")
        fill = _SHADES(row.probability) if pd.notna(row.get("probability")) else "white"
        edge: dict[str, Any] = {
            "markeredgecolor": style.RED if affected else style.BLACK,
            "markeredgewidth": 1.8 if affected else 0.6,
        }
        position = x[person], generation[person]
        axes.plot(*position, shape, markersize=size * (0.8 if shape == "D" else 1), markerfacecolor=fill, **edge)
        if width * len(str(person)) < 130:
            axes.annotate(
                str(person),
                position,
                (0, -size / 2 - 2),
                textcoords="offset points",
                ha="center",
                va="top",
                fontsize=5.5,
            )
    margin = max(0.7, (10 - width) / 2)
    axes.set(xlim=(min(x.values()) - margin, max(x.values()) + margin), ylim=(max(generation.values()) + 0.4, -0.35))
    axes.set_axis_off()


def _assign_generations(parents: Parents) -> dict[str, int]:
    generation: dict[str, int] = {}
    order = list(TopologicalSorter(parents).static_order())
    for person in order:
        generation[person] = max((generation[parent] + 1 for parent in parents[person]), default=0)
    # People without siblings move to the generation just above their earliest child.
    for person in reversed(order):
        if below := [generation[child] for child, couple in parents.items() if person in couple]:
            siblings = sum(couple == parents[person] for couple in parents.values()) if parents[person] else 1
            generation[person] = min(below) - 1 if siblings == 1 else generation[person]
    return generation


def _compute_x_positions(parents: Parents, generation: dict[str, int]) -> dict[str, float]:
    """Order each generation depth-first from the founders, then align parents and children iteratively."""
    rows: dict[int, list[str]] = defaultdict(list)
    children = {person: [child for child in parents if person in parents[child]] for person in parents}
    seen: set[str] = set()

    def visit_person(person: str) -> None:
        mates = list(dict.fromkeys(mate for child in children[person] for mate in parents[child] if mate != person))
        joining = [mate for mate in mates if mate not in seen and not parents[mate]]
        # A second mate goes on the other side.
        for member in [*joining[1:2], person, *joining[:1], *joining[2:]]:
            seen.add(member)
            rows[generation[member]].append(member)
        for parent in [*joining[1:2], *joining[:1], *joining[2:], person]:
            for child in children[parent]:
                if child not in seen:
                    visit_person(child)

    for person in sorted(parents, key=lambda member: generation[member]):
        if person not in seen:
            visit_person(person)
    x = {person: float(index) for row in rows.values() for index, person in enumerate(row)}
    for _ in range(60):
        target_positions = defaultdict(list)
        for couple in set(parents.values()) - {()}:
            siblings = [child for child in children[couple[0]] if parents[child] == couple]
            gap = np.mean([x[child] for child in siblings]) - np.mean([x[parent] for parent in couple])
            for index, parent in enumerate(sorted(couple, key=x.__getitem__)):
                target_positions[parent].append(
                    np.mean([x[member] for member in couple]) + gap / 2 + (index - 0.5) * (len(couple) - 1)
                )
            for child in siblings:
                target_positions[child].append(x[child] - gap / 2)
        for row in rows.values():
            targets = np.array([np.mean(target_positions[person] or x[person]) for person in row]) - np.arange(len(row))
            x |= dict(zip(row, isotonic_regression(targets).x + np.arange(len(row)), strict=True))
    return x
