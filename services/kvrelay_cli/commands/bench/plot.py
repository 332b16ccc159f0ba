"""`kvrelay bench plot`: a panel for each figure, a row for each workload, a colour for each run."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.results import Result, Run, read_run
from kvrelay_cli.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_RUNS = 10  # the colours that matplotlib tells apart
COLUMNS = 3


class Panel(NamedTuple):
    title: str
    value: Callable[[Result], float | None]


def _percentile(title: str, spread: str, which: str) -> Panel:
    return Panel(
        f"{title}, {which} (ms) ↓", lambda result: getattr(getattr(result, spread), which, None)
    )


PANELS = [
    Panel("Output tokens a second ↑", lambda result: result.output_tokens_per_second),
    _percentile("First token", "ttft_ms", "p50"),
    _percentile("First token", "ttft_ms", "p99"),
    _percentile("Each later token", "tpot_ms", "p50"),
    _percentile("Gap between chunks", "gap_ms", "p99"),
    Panel("Cache hit rate (%) ↑", lambda result: result.hit_rate and 100 * result.hit_rate),
    Panel(
        "Goodput, requests a second ↑",
        lambda result: result.goodput.requests_per_second if result.goodput else None,
    ),
    _percentile("Cold prompts' first token", "cold_ttft_ms", "p50"),
]


def plot(files: list[Path], output: Path) -> None:
    if len(files) > MAX_RUNS:
        raise StartupError(f"a plot holds at most {MAX_RUNS} runs")
    figure = draw([_labelled_run(file, files) for file in files])
    if not output.suffix:
        output = output.with_name(f"{output.name}.png")
    try:
        figure.savefig(output.expanduser(), dpi=150)
    except OSError as error:
        raise StartupError(f"cannot write {output}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"cannot write {output}: {error}") from error
    print(f"wrote {output}")


def draw(runs: list[Run]) -> "Figure":
    try:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError as error:
        raise StartupError("plots need matplotlib: pip install matplotlib") from error

    results = [result for run in runs for result in run.results]
    workloads = list(dict.fromkeys(result.workload for result in results))
    panels = [panel for panel in PANELS if any(panel.value(each) is not None for each in results)]
    rows = -(-len(panels) // COLUMNS)
    row_inches = 0.7 + 0.2 * len(workloads) * (len(runs) + 1)
    figure = Figure(figsize=(4.2 * COLUMNS, 0.6 + rows * row_inches), layout="constrained")
    for at, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(rows, COLUMNS, at), panel, runs, workloads)
    keys = [Patch(color=f"C{at}") for at in range(len(runs))]
    names = [_plain(f"{run.label}{_flaws(run)}") for run in runs]
    figure.legend(keys, names, loc="outside upper center", ncols=COLUMNS, frameon=False)
    return figure


def _draw_panel(axes: "Axes", panel: Panel, runs: list[Run], workloads: list[str]) -> None:
    thickness = 1 / (len(runs) + 1)
    for at, run in enumerate(runs):
        for result in run.results:
            if (value := panel.value(result)) is not None:
                place = workloads.index(result.workload) + (at - (len(runs) - 1) / 2) * thickness
                bar = axes.barh(place, value, 0.9 * thickness, color=f"C{at}")
                label = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
                axes.bar_label(bar, [label], padding=3, fontsize=8)
    axes.set_title(panel.title, loc="left", fontsize=10)
    axes.set_yticks(range(len(workloads)), map(_plain, workloads))
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.margins(x=0.15)
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)


def _labelled_run(file: Path, files: list[Path]) -> Run:
    run = read_run(file)
    if not run.results:
        raise StartupError(f"{file} holds no results")
    is_stem_unique = [each.stem for each in files].count(file.stem) == 1
    return replace(run, label=run.label or (file.stem if is_stem_unique else str(file)))


def _flaws(run: Run) -> str:
    """Failures flatter a run's times, so the legend owns up to them."""
    failed = sum(result.failed for result in run.results)
    is_interrupted = any(result.is_interrupted for result in run.results)
    return f" ({failed:,} failed)" * bool(failed) + " (interrupted)" * is_interrupted


def _plain(text: str) -> str:
    return one_line(text, 80).replace("$", r"\$")  # or matplotlib would read it as mathematics
