"""Compares simulated times with published measurements, and rewrites the tables and plots of docs/accuracy.md.

Needs Python 3.11 and matplotlib.
"""

import argparse
import csv
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

from accuracy_jobs import Job, Row, collective_job, decode_job, fp8_job, kernel_job, step_job
from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "accuracy.md"
PLOTS = ROOT / "docs" / "accuracy"
# The tokens that the decoding runs are taken to have in each cache. docs/accuracy.md says why.
DECODE_CONTEXT = 512

# The set and op of the rows that some constant of a preset was fitted to.
FITTED = re.compile(r"(aiconfigurator|recipes-7x|scaling-book) .*|pytorchsim-v6e matmul|recipes-v6e all_reduce")


@dataclass(frozen=True)
class Result:
    """A measurement, beside the simulation of it."""

    row: Row
    job: Job
    measured: float
    summary: dict[str, Any]

    @property
    def predicted(self) -> float:
        return float(self.summary["step_seconds"])

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1

    @property
    def op(self) -> str:
        return self.row.get("op", "step with experts" if self.row.get("experts") else "step")

    @property
    def is_fitted(self) -> bool:
        return bool(FITTED.fullmatch(f"{self.row['set']} {self.op}"))


@dataclass(frozen=True)
class Topic:
    """A table of measurements, and the simple formula that the simulator has to beat on it."""

    name: str
    job: Callable[[Row], Job | None]
    # Whether a row counts towards the headline figure.
    is_main: Callable[[Result], bool]
    headline: str
    # What each of the baseline's constants multiplies, and how the products make a time.
    terms: Callable[[Result], Sequence[float]]
    combine: Callable[[Sequence[float]], float]
    # Where its rows are, if not in the file of its name. It then has no plot.
    file: str | None = None
    # What tells its headline rows apart, besides their chip.
    label: Callable[[Row], str] = lambda _: "headline"


def decoding(name: str, headline: str, context: int | None) -> Topic:
    return Topic(
        name,
        lambda row: decode_job(row, context),
        lambda _: True,
        headline,
        lambda result: (1 / int(result.row["tp"]), int(result.row["global_batch"])),
        sum,
        "steps",
        lambda row: f"dp={row['dp']}, tp={row['tp']}",
    )


TOPICS = (
    Topic(
        "kernels",
        kernel_job,
        lambda result: result.op == "matmul" and result.row["grade"] == "A",
        "bf16 matrix products",
        lambda result: (1, result.summary["matmul_flops_per_device"], result.job.bytes),
        lambda parts: parts[0] + max(parts[1:]),
    ),
    Topic(
        "collectives",
        collective_job,
        lambda result: result.row["set"] == "aiconfigurator",
        "NCCL collectives in one node",
        lambda result: (1, result.job.ring_steps, result.summary["bytes_sent_per_device"]),
        sum,
    ),
    Topic(
        "steps",
        step_job,
        lambda result: result.row["grade"] != "C" and bool(result.row["remat"]) and not result.row["experts"],
        "Dense training steps",
        lambda result: (result.summary["model_flops"] / result.summary["devices"],),
        sum,
    ),
    Topic(
        "fp8",
        fp8_job,
        lambda _: True,
        "fp8 training steps",
        lambda result: (result.summary["model_flops"] / result.summary["devices"],),
        sum,
        "steps",
        lambda row: f"{row['model']}, {row['set']}",
    ),
    decoding("decoding", f"Decoding, with {DECODE_CONTEXT} tokens in each cache", DECODE_CONTEXT),
    decoding("full-caches", "The same runs, with full caches", None),
)


def simulate(binary: Path, row: Row, job: Job) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, job.file)
        program.write_text(job.text)
        done = subprocess.run([binary, "plan", program, *job.options, "--json"], capture_output=True, check=False)
    # Status 1 is a plan that does not fit, which still has a time.
    if done.returncode not in (0, 1):
        raise SystemExit(f"plan {' '.join(job.options)} failed on {row}:\n{done.stderr.decode()}")
    measured = float(row["time_s"]) if "time_s" in row else float(row["time_us"]) / 1e6
    return Result(row, job, measured, json.loads(done.stdout))


def baseline_error(topic: Topic, results: Sequence[Result]) -> float:
    """The least mean error that a pattern search finds for the baseline's constants, on these very results."""
    shares = [[term / result.measured for term in topic.terms(result)] for result in results]

    def error(constants: Sequence[float]) -> float:
        total = sum(abs(topic.combine([c * s for c, s in zip(constants, row, strict=True)]) - 1) for row in shares)
        return total / len(shares)

    # Each constant starts at the most that it can be without one term alone exceeding a measurement.
    best = [1 / (max(column) or 1) for column in zip(*shares, strict=True)]
    step, least = 2.0, error(best)
    while step > 1.0005:
        moves = product((1 / step, 1, step), repeat=len(best))
        moved = min(([c * factor for c, factor in zip(best, move, strict=True)] for move in moves), key=error)
        if error(moved) < least - 1e-7:
            best, least = moved, error(moved)
        else:
            step = math.sqrt(step)
    return least


def grouped(results: Iterable[Result], key: Callable[[Result], tuple[str, ...]]) -> dict[tuple[str, ...], list[Result]]:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


ERRORS = ("Timings", "Mean error", "Median bias", "Worst", "Baseline")


def errors(topic: Topic, results: Sequence[Result]) -> list[str]:
    """The columns of ERRORS. The baseline is fitted for each chip, and needs more timings than it has constants."""
    signed = [result.error for result in results]
    chips = grouped(results, lambda result: (result.row["chip"],)).values()
    baseline = sum(len(chip) * baseline_error(topic, chip) for chip in chips) / len(results)
    has_baseline = all(len(chip) > len(topic.terms(chip[0])) for chip in chips)
    return [
        str(len(results)),
        f"{mean(map(abs, signed)):.1%}",
        f"{median(signed):+z.0%}",
        f"{max(signed, key=abs):+.0%}",
        f"{baseline:.1%}" if has_baseline else "",
    ]


def details(topic: Topic, results: Sequence[Result]) -> str:
    """A line for each chip of the headline rows, and then one for each other set."""

    def key(result: Result) -> tuple[str, ...]:
        if topic.is_main(result):
            return (result.row["chip"], topic.label(result.row))
        return (result.row["chip"], f"{result.op}, {result.row['set']}")

    def line(name: tuple[str, ...], group: Sequence[Result]) -> list[str]:
        fitted = sum(result.is_fitted for result in group)
        grades = ", ".join(sorted({result.row["grade"] for result in group}))
        return [*name, grades, {0: "no", len(group): "yes"}.get(fitted, f"{fitted} of them"), *errors(topic, group)]

    groups = grouped(sorted(results, key=lambda result: not topic.is_main(result)), key)
    return table(("Chip", "Rows", "Grade", "Fitted to", *ERRORS), (line(*group) for group in groups.items()))


def plot(topic: Topic, results: Sequence[Result]) -> None:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    times, ratios = figure.subplots(1, 2)
    chips = grouped(results, lambda result: (result.row["chip"],))
    for number, ((chip,), own) in enumerate(sorted(chips.items())):
        color, marker = f"C{number}", "os^Dv<>p"[number % 8]
        for is_main in (True, False):
            shown = [result for result in own if topic.is_main(result) == is_main]
            measured, face = [result.measured for result in shown], color if is_main else "none"
            style: dict[str, Any] = {"s": 20, "marker": marker, "edgecolors": color, "facecolors": face, "alpha": 0.8}
            times.scatter(measured, [result.predicted for result in shown], label=chip if is_main else None, **style)
            ratios.scatter(measured, [1 + result.error for result in shown], **style)
    ends = [min(result.measured for result in results), max(result.measured for result in results)]
    times.plot(ends, ends, color="gray", linewidth=0.8, zorder=0)
    times.set(xscale="log", yscale="log", xlabel="measured, s", ylabel="predicted, s")
    times.legend(frameon=False)
    ratios.axhspan(0.9, 1.1, color="0.92", zorder=0)
    ratios.axhline(1, color="gray", linewidth=0.8, zorder=0)
    ratios.set(xscale="log", xlabel="measured, s", ylabel="predicted / measured")
    figure.suptitle(f"{topic.headline} (filled), and other {topic.name} (hollow)")
    # Without a salt and with a date, every run would write another file.
    with rc_context({"svg.hashsalt": "shardwright", "svg.fonttype": "none"}):
        figure.savefig(PLOTS / f"{topic.name}.svg", metadata={"Date": None})


def constants() -> str:
    """The keys of the presets whose comments say that they are fitted."""
    rows = []
    for preset in sorted((ROOT / "cluster" / "presets").glob("*.toml")):
        section, fitted = "", []
        for line in preset.read_text().splitlines():
            if header := re.match(r"\[chip\.?(.*)\]", line):
                section = header[1] and f"{header[1]}."
            elif key := re.match(r'(\w+) = "?(.*?)"? +# (\[fit\]|fitted)', line):
                fitted.append(f"`{section}{key[1]}` {key[2]}")
        rows.append((preset.stem, ", ".join(fitted) or "None"))
    return table(("Chip", "Fitted constants"), (row for row in rows if row[0] != "cpu"))


def sources(results: Iterable[Result]) -> str:
    groups = grouped(results, lambda result: (*re.split("[@:]", result.row["source"])[:2], result.row["licence"]))
    rows = (
        (
            ", ".join(sorted({result.row["set"] for result in group})),
            f"[{repository}](https://github.com/{repository}/tree/{commit})",
            licence,
            len({tuple(result.row.values()) for result in group}),
        )
        for (repository, commit, licence), group in groups.items()
    )
    return table(("Set", "Published in", "Licence", "Timings"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of kernels.csv, collectives.csv and steps.csv")
    parser.add_argument("binary", type=Path, help="a release build of shardwright")
    parser.add_argument("--rows", action="store_true", help="also print the error of every row")
    arguments = parser.parse_args()

    PLOTS.mkdir(exist_ok=True)
    parts, headlines, everything = {"constants": constants()}, [], []
    for topic in TOPICS:
        source = f"{topic.file or topic.name}.csv"
        with (arguments.measurements / source).open(newline="") as file:
            rows = list(csv.DictReader(file))
        jobs = [(row, job) for row in rows if (job := topic.job(row))]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(lambda pair: simulate(arguments.binary.resolve(), *pair), jobs))
        headlines.append([topic.headline, *errors(topic, [result for result in results if topic.is_main(result)])])
        coverage = f"{len(results)} of the {len(rows)} rows of `{source}` are simulated here."
        parts[topic.name] = f"{details(topic, results)}\n\n{coverage}"
        if topic.file is None:
            plot(topic, results)
        everything += results
    parts |= {"headlines": table(("Measurements", *ERRORS), headlines), "sources": sources(everything)}

    page = PAGE.read_text()
    for name, text in parts.items():
        before, rest = page.split(f"<!-- {name} -->")
        page = f"{before}<!-- {name} -->\n\n{text}\n\n<!-- end -->{rest.split('<!-- end -->', 1)[1]}"
    PAGE.write_text(page)
    for result in everything if arguments.rows else ():
        columns = ("set", "chip", "op", "m", "k", "n", "shape", "ranks", "bytes", "model", "chips", "remat")
        print(f"{result.error:+7.1%} of {result.measured:9.3g} s:", *filter(None, map(result.row.get, columns)))
    print(parts["headlines"])


if __name__ == "__main__":
    main()
