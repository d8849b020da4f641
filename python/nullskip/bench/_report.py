"""A benchmark's results, as tables or as JSON."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, geometric_mean
from typing import Any

from nullskip._format import type_name
from nullskip._table import printable
from nullskip.bench._contest import SUBJECT, Entry, Result
from nullskip.bench._terminal import print_table

FORMAT_VERSION = 1

_AVERAGES: dict[str, Callable[..., float]] = {"geometric": geometric_mean, "plain": fmean}

Details = Callable[[Result], dict[str, str]]  # a benchmark's own columns


@dataclass(frozen=True)
class Mean:
    section: str
    dtype: str
    group: str
    cases: int
    speedups: dict[str, float]
    read_floor_share: float | None


def means(results: Sequence[Result], kind: str = "geometric") -> list[Mean]:
    """One for each group. A figure that any of its cases lacks is left out, so that no mean hides a failure."""
    found, average = [], _AVERAGES[kind]
    grouped = [result for result in results if result.case.group]
    for members in split(grouped, lambda result: (result.case.section, result.case.dtype, result.case.group)):
        case = members[0].case
        peers = [name for name in members[0].speedups if all(name in member.speedups for member in members)]
        speedups = {name: average(member.speedups[name] for member in members) for name in peers}
        shares = [member.read_floor_share for member in members if member.read_floor_share]
        share = average(shares) if len(shares) == len(members) else None
        found.append(Mean(case.section, type_name(case.dtype), str(case.group), len(members), speedups, share))
    return found


def json_head(benchmark: str, machine: Mapping[str, Any], *, ok: bool) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "benchmark": benchmark, **machine, "ok": ok}


def as_json(benchmark: str, machine: Mapping[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    return json_head(benchmark, machine, ok=not any(result.failures for result in results)) | {
        "results": [_result_as_json(result) for result in results],
        "geometric_means": [asdict(mean) for mean in means(results)],
    }


def print_machine(machine: Mapping[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{machine['hardware']}; {versions}")
    if (tuned := machine.get("tuned_kernel_params")) is not None:
        print(f"nullskip's kernels are {'tuned for this run' if tuned else 'untuned'}.")


def print_tables(
    machine: Mapping[str, Any],
    titles: Mapping[str, str],
    results: Sequence[Result],
    details: Details = lambda _: {},
    kinds_of_mean: Sequence[str] = ("geometric",),
) -> None:
    print_machine(machine)
    print("Shapes are out × in × tokens. Times are in µs. In brackets: how many times as fast nullskip is.")
    for section in split(results, lambda result: (result.case.section, result.case.dtype)):
        case = section[0].case
        _print_section(f"{titles[case.section]} ({type_name(case.dtype)})", section, details, kinds_of_mean)


def print_models(title: str, columns: Mapping[str, tuple[str, int, str]], rows: Sequence[Mapping[str, Any]]) -> None:
    """A column has its key in the rows, a unit and a format. One that would be empty is left out."""
    shown = {name: column for name, column in columns.items() if any(row[column[0]] for row in rows)}
    cells = [
        [row["name"], *(form.format(row[key] / unit) if row[key] else "" for key, unit, form in shown.values())]
        for row in rows
    ]
    print_table(title, ["model", *shown], cells, words=["model"])


def failures(results: Sequence[Result]) -> list[str]:
    return [describe_problem(result, entry) for result in results for entry in result.failures]


def describe_problem(result: Result, entry: Entry) -> str:
    variant = f" ({entry.variant})" if entry.variant else ""
    return printable(f"{result.case.label}: {entry.name}{variant}: {entry.problem}")


def split(results: Sequence[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    parts: dict[Hashable, list[Result]] = {}
    for result in results:
        parts.setdefault(key(result), []).append(result)
    return list(parts.values())


def _result_as_json(result: Result) -> dict[str, Any]:
    case = result.case
    size = {"packed_over_stored": result.packed_over_stored} if result.packed_over_stored else {}
    return {
        "section": case.section,
        "case": case.label,
        "dtype": type_name(case.dtype),
        **dict(zip(("out", "in", "tokens"), case.shape, strict=True)),
        **case.traits,
        **size,
        "kernel": result.kernel,
        "us": result.best_us,
        "speedups": result.speedups,
        "read_floor_us": result.read_floor_us,
        "read_floor_share": result.read_floor_share,
        "contenders": [asdict(entry) for entry in result.entries],
    }


def _print_section(title: str, results: Sequence[Result], details: Details, kinds_of_mean: Sequence[str]) -> None:
    names = list(dict.fromkeys([SUBJECT, *(entry.name for result in results for entry in result.entries)]))
    rows = [
        {"case": result.case.label, "of read floor": _percent(result.read_floor_share), "kernel": result.kernel or ""}
        | details(result)
        | {name: _time(result, name) for name in names}
        | {"packed/stored": f"{result.packed_over_stored:.3f}" if result.packed_over_stored else ""}
        for result in results
    ]
    rows += [
        {"case": f"{kind} mean, {mean.group}", "of read floor": _percent(mean.read_floor_share)}
        | {name: f"({speedup:.2f}×)" for name, speedup in mean.speedups.items()}
        for kind in kinds_of_mean
        for mean in means(results, kind)
        if mean.cases > 1
    ]
    columns = "case", *details(results[0]), *names, "of read floor", "packed/stored", "kernel"
    header = [name for name in columns if any(row.get(name) for row in rows)]
    print_table(
        title, header, [[row.get(name, "") for name in header] for row in rows], words=("case", "pattern", "kernel")
    )
    for result in results:
        for entry in result.entries:
            if entry.problem:
                print(describe_problem(result, entry))


def _time(result: Result, name: str) -> str:
    if name not in result.best_us:
        return "see below" if any(entry.name == name for entry in result.entries) else ""
    speedup = f" ({result.speedups[name]:.2f}×)" if name in result.speedups else ""
    return f"{result.best_us[name]:,.1f}{speedup}"


def _percent(share: float | None) -> str:
    return f"{share:.0%}" if share else ""
