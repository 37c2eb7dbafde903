"""Prints compare.py's results as Markdown tables, and draws farhand's leads.

python benchmarks/report.py RESULTS.json [--chart docs/speed.svg]
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from systems import ARRAY_PEERS, OWN, PEERS

Results = dict[str, Any]
FIGURES = (
    *("start_s", "round_trip_us", "chain_ops_s", "mixed_ops_s", "hops_s"),
    *("put_gb_s", "copy_gb_s", "get_gb_s", "trip_gb_s", "train_steps_s", "loss_at_20"),
)
DURATIONS = {"start_s", "round_trip_us"}
RIVALS = {"numpy": "NumPy"} | ARRAY_PEERS  # On whole programs.


class Contest(NamedTuple):
    title: str
    figure: str
    target: float
    system: str = "farhand"
    rivals: tuple[str, ...] = tuple(PEERS)
    rival_figure: str | None = None


class Lead(NamedTuple):
    contest: Contest
    rival: str
    ratio: float


CONTESTS = (
    Contest("Chain of adds", "chain_ops_s", 35),
    Contest("Chain of mixed ops", "mixed_ops_s", 15, rival_figure="chain_ops_s"),
    Contest("Round trip", "round_trip_us", 2.5),
    Contest("Hops between workers", "hops_s", 5),
    Contest("Bulk trip", "trip_gb_s", 3),
    Contest("Bulk trip, no shared memory", "trip_gb_s", 1, system="farhand-grpc", rivals=("dask", "torch")),
    Contest("Training step", "train_steps_s", 5),
    Contest("Start", "start_s", 2),
)

PROGRAM_CONTESTS = (
    (Contest("Whole programs, geometric mean", "", 1.5, rivals=tuple(RIVALS)), statistics.geometric_mean),
    (Contest("The worst of them", "", 0.7, rivals=tuple(RIVALS)), min),
    (Contest("The worst against a distributed peer", "", 1, rivals=tuple(ARRAY_PEERS)), min),
    (Contest("The mean, no shared memory", "", 1.2, "farhand-grpc", tuple(RIVALS)), statistics.geometric_mean),
)


def median(results: Results, system: str, figure: str, section: str = "systems") -> float | None:
    rounds = results.get(section, {}).get(system, {}).get("rounds", [])
    values = [figures[figure] for figures in rounds if figure in figures]
    return statistics.median(values) if values else None


def jobs(results: Results) -> list[str]:
    return list(results["programs"]["numpy"]["rounds"][0]) if "numpy" in results.get("programs", {}) else []


def job_leads(results: Results, system: str, rivals: Iterable[str]) -> dict[str, tuple[float, str]]:
    """For each job that one of the rivals ran, the lead over the quickest of them, and its name."""
    found = {}
    for job in jobs(results):
        theirs = [(seconds, RIVALS[rival]) for rival in rivals if (seconds := median(results, rival, job, "programs"))]
        if theirs and (ours := median(results, system, job, "programs")):
            found[job] = min(theirs)[0] / ours, min(theirs)[1]
    return found


def program_leads(results: Results) -> list[Lead]:
    def names(rivals: Iterable[str]) -> str:
        ran = [RIVALS[rival] for rival in rivals if rival in results["programs"]]
        return ran[0] if len(ran) == 1 else f"the best of {', '.join(ran[:-1])} and {ran[-1]}"

    found = []
    for contest, summary in PROGRAM_CONTESTS:
        if ratios := [ratio for ratio, _ in job_leads(results, contest.system, contest.rivals).values()]:
            found.append(Lead(contest, names(contest.rivals), summary(ratios)))
    return found


def leads(results: Results) -> list[Lead]:
    found = []
    for contest in CONTESTS:
        ours = median(results, contest.system, contest.figure)
        candidates = [
            Lead(contest, PEERS[rival], theirs / ours if contest.figure in DURATIONS else ours / theirs)
            for rival in contest.rivals
            if ours and (theirs := median(results, rival, contest.rival_figure or contest.figure))
        ]
        if candidates:
            found.append(min(candidates, key=lambda lead: lead.ratio))
    return found


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def verdict(lead: Lead) -> list[str]:
    missed = "" if lead.ratio >= lead.contest.target else " (missed)"
    return [f"{number(lead.ratio)}x", lead.rival, f"{lead.contest.target:g}x{missed}"]


def titles(systems: dict[str, Any]) -> list[str]:
    return [OWN.get(name) or f"{(PEERS | RIVALS)[name]} {system['version']}" for name, system in systems.items()]


def program_tables(results: Results) -> list[str]:
    if not (found := program_leads(results)):
        return []
    systems, each = results["programs"], job_leads(results, "farhand", RIVALS)
    rows = [
        [f"`{job}`", *(number(median(results, name, job, "programs")) for name in systems), f"{number(lead)}x", rival]
        for job, (lead, rival) in each.items()
    ]
    return [
        table(["Work", "Lead", "Over", "Target"], [[lead.contest.title, *verdict(lead)] for lead in found]),
        table(["Seconds", *titles(systems), "Lead", "Over"], rows),
    ]


def markdown(results: Results) -> str:
    systems, parts = results["systems"], program_tables(results)
    if found := leads(results):
        rows = [[lead.contest.title, f"`{lead.contest.figure}`", *verdict(lead)] for lead in found]
        parts.append(table(["Work", "Figure", "Lead", "Over", "Target"], rows))
    if systems:
        rows = [[f"`{figure}`", *(number(median(results, name, figure)) for name in systems)] for figure in FIGURES]
        parts.append(table(["Figure", *titles(systems)], rows))
    rounds = max((len(x["rounds"]) for x in [*systems.values(), *results.get("programs", {}).values()]), default=0)
    parts.append(f"Medians of {rounds} round{'' if rounds == 1 else 's'} on {results['machine']}.")
    if results["failures"]:
        parts.append(f"Failed, and left out: {', '.join(results['failures'])}.")
    if results["smoke"]:
        parts.append("This was a smoke run: its sizes are too small for the figures to mean anything.")
    return "\n\n".join(parts)


def draw(found: list[Lead], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text and ids stay fixed, so that the file is small and changes only when the figures do.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "farhand"})
    figure = Figure(figsize=(7.5, 0.9 + 0.34 * len(found)), layout="constrained")
    axes = figure.subplots()
    ratios = [lead.ratio for lead in found]
    bars = axes.barh(
        [lead.contest.title for lead in found],
        [ratio - 1 for ratio in ratios],
        left=1,
        height=0.65,
        color=["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios],
    )
    for bar, lead in zip(bars, found, strict=True):
        label, end = f"{number(lead.ratio)}x {lead.rival}", (max(lead.ratio, 1), bar.get_center()[1])
        axes.annotate(label, end, xytext=(4, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlim=(min(1, *ratios) / 1.2, max(1, *ratios) * 5))
    axes.set_xlabel("Times as fast as the peer named (log scale)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, default=Path(__file__).resolve().parents[1] / "docs" / "speed.svg")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    print(markdown(results))
    each = job_leads(results, "farhand", RIVALS)
    if found := [*(Lead(Contest(job, job, 1), rival, ratio) for job, (ratio, rival) in each.items()), *leads(results)]:
        draw(found, options.chart)


if __name__ == "__main__":
    main()
