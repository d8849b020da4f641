"""The picture of a sweep over sparsities: a panel for each type, and a line for each block."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nullskip.bench import _terminal, _triton
from nullskip.bench._break_even import Curve, curves
from nullskip.bench._contest import DENSE, Result
from nullskip.bench._options import EIGHT_BITS
from nullskip.bench._terminal import UsageError

SUFFIXES = (".png", ".svg", ".pdf")


def require_writable(path: Path) -> None:
    """Finds out before the measurements, not after."""
    _terminal.require("matplotlib", "bench", "--plot")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"--plot is {str(path)!r}, but must end in one of {', '.join(SUFFIXES)}")
    _terminal.require_folder_of("--plot", path)


def save(path: Path, hardware: str, results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    ours, peers = list(curves(results, DENSE)), list(curves(results, DENSE, _triton.NAME))
    if not ours:
        raise UsageError(f"{str(path)!r} is not written, since the sweep has no point with both times")
    dtypes = list(dict.fromkeys(curve.dtype for curve in ours))
    shapes = dict.fromkeys(str(result.case.shape) for result in results if result.case.section == "sweep")

    figure = Figure(figsize=(1.5 + 5.5 * len(dtypes), 5.5), layout="constrained")
    mean = "Geometric mean over " * (len(shapes) > 1)
    figure.suptitle(f"{hardware}\n{mean}{', '.join(shapes)} (out × in × tokens)", fontsize="medium", wrap=True)
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for panel, dtype in zip(panels, dtypes, strict=True):
        _draw(panel, *([curve for curve in each if curve.dtype == dtype] for each in (ours, peers)))
    panels[0].set_ylabel("Speed over dense")
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"cannot write the plot to {str(path)!r}: {error.strerror}") from error


def _draw(panel: Any, ours: Sequence[Curve], peers: Sequence[Curve]) -> None:
    from matplotlib import ticker

    panel.axhline(1, color="black", linewidth=1)
    for curve in ours:
        note = "" if curve.break_even is None else f", breaks even at {curve.verdict}"
        (line,) = panel.plot(*zip(*curve.speedups.items(), strict=True), "o-", markersize=4, label=curve.pattern + note)
        for peer in peers:
            if peer.pattern == curve.pattern:
                panel.plot(*zip(*peer.speedups.items(), strict=True), "x:", color=line.get_color())
    if peers:
        panel.plot([], [], "x:", color="gray", label=f"tuned {_triton.NAME}, in the block's colour")

    dtype = ours[0].dtype
    title = dtype + ", against dense bfloat16" * (dtype in EIGHT_BITS)
    panel.set(title=title, xlabel="Blocks that are zero", yscale="log")
    panel.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7), numticks=20))
    panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    panel.yaxis.set_minor_locator(ticker.NullLocator())
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
    panel.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize="small")
