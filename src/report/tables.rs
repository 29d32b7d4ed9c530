//! The tables of the report.

use std::collections::{BTreeMap, BTreeSet};

use super::arguments::Argument;
use super::table::{Cell, Table};
use crate::units::{bytes, percent};
use crate::{AxisPart, CollectiveSummary, LinkSummary, RunnerUp, Summary};

pub(super) struct Tables {
    pub regions: Table,
    pub largest: Table,
    pub lines: Table,
    pub collectives: Table,
    pub arguments: Table,
    pub links: Table,
    pub critical_path: Table,
    pub kernels: Table,
    pub plans: Table,
}

impl Tables {
    pub fn of(summary: &Summary, arguments: &[Argument]) -> Self {
        Self {
            regions: regions(summary),
            largest: largest(summary),
            lines: lines(&summary.collectives),
            collectives: collectives(&summary.collectives),
            arguments: argument_table(arguments),
            links: links(&summary.links),
            critical_path: critical_path(summary),
            kernels: kernels(summary),
            plans: plans(summary),
        }
    }
}

fn regions(summary: &Summary) -> Table {
    let rows = summary.regions.iter().enumerate().map(|(number, region)| {
        [
            Cell::text(format!("region {number}: {}", region.label())),
            Cell::seconds(region.busy_seconds).out_of(summary.step_seconds),
            Cell::seconds(region.bubble_seconds).out_of(summary.step_seconds),
            Cell::bytes(region.peak_memory_bytes).out_of(summary.peak_memory_bytes as f64),
            Cell::bytes(region.bytes_sent),
        ]
    });
    Table::new("regions", "Regions", ["Region", "Busy", "Bubble", "Peak memory", "Sent"], rows)
}

fn largest(summary: &Summary) -> Table {
    let peak = summary.peak_memory_bytes as f64;
    let rows = summary.largest_values.iter();
    let rows =
        rows.map(|value| [Cell::text(&value.name), Cell::text(&value.ty), Cell::bytes(value.bytes).out_of(peak)]);
    Table::new("largest", "Largest values at the peak", ["Value", "Tile", "Size"], rows)
}

/// The collectives of each source line, added up.
fn lines(collectives: &[CollectiveSummary]) -> Table {
    let mut lines = BTreeMap::<&str, (BTreeSet<String>, CollectiveSummary)>::new();
    for row in collectives {
        let (kinds, total) = lines.entry(&row.source).or_default();
        kinds.insert(format!("{} over {}", row.kind, row.over));
        total.runs = total.runs.saturating_add(row.runs);
        total.bytes_sent = total.bytes_sent.saturating_add(row.bytes_sent);
        total.seconds += row.seconds;
        total.exposed_seconds += row.exposed_seconds;
    }
    let mut lines = Vec::from_iter(lines);
    lines.sort_by(|(_, (_, a)), (_, (_, b))| {
        b.exposed_seconds.total_cmp(&a.exposed_seconds).then(b.seconds.total_cmp(&a.seconds))
    });
    let longest = most(lines.iter().map(|(_, (_, total))| total.seconds));
    let rows = lines.into_iter().map(|(place, (kinds, total))| {
        traffic_row(place, Cell::text(Vec::from_iter(kinds).join(", ")), &total, longest)
    });
    Table::new("lines", "By source line", ["Source", "Collectives", "Runs", "Sent", "Total", "Exposed"], rows)
}

fn collectives(collectives: &[CollectiveSummary]) -> Table {
    let longest = most(collectives.iter().map(|row| row.seconds));
    let rows = collectives.iter().map(|row| {
        let what = Cell::text(format!("{} over {}", row.kind, row.over)).with_note(&row.reason);
        traffic_row(&row.source, what, row, longest)
    });
    Table::new("causes", "By cause", ["Source", "What and why", "Runs", "Sent", "Total", "Exposed"], rows)
}

fn traffic_row(place: &str, what: Cell, row: &CollectiveSummary, longest: f64) -> [Cell; 6] {
    let [total, exposed] = [row.seconds, row.exposed_seconds].map(|time| Cell::seconds(time).out_of(longest));
    [Cell::place(place), what, Cell::count(row.runs), Cell::bytes(row.bytes_sent), total, exposed]
}

fn argument_table(arguments: &[Argument]) -> Table {
    let largest = most(arguments.iter().map(|argument| argument.bytes as f64));
    let rows = arguments.iter().map(|argument| {
        let size = Cell::bytes(argument.bytes).out_of(largest);
        [Cell::text(&argument.name).with_note(&argument.ty), Cell::text(&argument.sharding), size]
    });
    Table::new("arguments", "Arguments", ["Argument", "Sharding", "On a device"], rows)
}

fn links(links: &[LinkSummary]) -> Table {
    let axis = |AxisPart { axis, size, stride, form }: &AxisPart| match stride {
        1 => format!("{axis} ({form} of {size})"),
        _ => format!("{axis} ({form} of {size}, {stride} apart)"),
    };
    let rows = links.iter().map(|link| {
        [
            Cell::text(link.name).with_note(format!("a {} of {}", link.form, link.size)),
            Cell::text(link.axes.iter().map(axis).collect::<Vec<_>>().join(", ")),
            Cell::number(link.bytes_per_second, format!("{}/s", bytes(link.bytes_per_second))),
            Cell::seconds(link.busy_seconds),
            Cell::number(link.utilization, percent(link.utilization, 1.0)).out_of(1.0),
        ]
    });
    let headings = ["Dimension", "Mesh axes on it", "One way", "Busy", "Share of the step"];
    Table::new("dimensions", "The busiest link of each dimension", headings, rows)
}

fn critical_path(summary: &Summary) -> Table {
    let rows = summary.breakdown.critical_path.iter().map(|row| {
        let time = Cell::seconds(row.seconds).out_of(summary.step_seconds);
        [Cell::place(&row.source), Cell::text(row.op), Cell::text(row.kind), Cell::count(row.runs), time]
    });
    Table::new("critical-path", "The critical path", ["Source", "Op", "Kind", "Runs", "Time"], rows)
}

fn kernels(summary: &Summary) -> Table {
    let rows = summary.breakdown.kernels.iter().map(|kernel| {
        let row = &kernel.time;
        let busy = kernel.busy_seconds.iter().map(|(unit, busy)| format!("{unit} {}", percent(*busy, row.seconds)));
        [
            Cell::place(&row.source),
            Cell::text(row.op).with_note(kernel.types.join(", ")),
            Cell::text(busy.collect::<Vec<_>>().join(", ")),
            Cell::count(row.runs),
            Cell::seconds(row.seconds).out_of(summary.step_seconds),
        ]
    });
    Table::new("kernels", "Kernels", ["Source", "Op and types", "Units busy", "Runs", "Time"], rows)
}

/// The winner of the search and then the others, if there are any.
fn plans(summary: &Summary) -> Table {
    let search = summary.search.as_ref();
    let others: Vec<&RunnerUp> =
        search.iter().flat_map(|search| search.alternative.iter().chain(&search.runners_up)).collect();
    let figures = || others.iter().filter_map(|plan| plan.figures);
    let slowest = most(figures().map(|figures| figures.step_seconds)).max(summary.step_seconds);
    let fullest = most(figures().map(|figures| figures.peak_memory_bytes as f64)).max(summary.peak_memory_bytes as f64);
    let row = |strategy: &str, source: &str, option: &Option<String>, why: &str, figures: Option<(f64, u64, u64)>| {
        let name = if strategy.is_empty() { source.into() } else { format!("{strategy} ({source})") };
        let [step, peak, sent] = figures.map_or_else(Default::default, |(step, peak, sent)| {
            [Cell::seconds(step).out_of(slowest), Cell::bytes(peak).out_of(fullest), Cell::bytes(sent)]
        });
        [Cell::text(name).with_note(option.clone().unwrap_or_default()), Cell::text(why), step, peak, sent]
    };
    let winner = search.filter(|_| !others.is_empty()).map(|search| {
        let figures = (summary.step_seconds, summary.peak_memory_bytes, summary.bytes_sent_per_device);
        row(&search.strategy, &search.source, &search.option, "this plan", Some(figures))
    });
    let rows = others.iter().map(|plan| {
        let figures = plan.figures.map(|own| (own.step_seconds, own.peak_memory_bytes, own.bytes_sent.round() as u64));
        row(&plan.strategy, &plan.source, &plan.option, &plan.why, figures)
    });
    let headings = ["Plan", "Beside this one", "Step", "Peak memory", "Sent"];
    Table::new("plans", "The plans that the search compared", headings, winner.into_iter().chain(rows))
}

fn most(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}
