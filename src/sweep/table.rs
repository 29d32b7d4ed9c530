//! A sweep as a table, and as CSV.

use std::fmt::{self, Display, Formatter};
use std::io;
use std::path::Path;

use comfy_table::{Table, presets};

use super::{Outcome, Point, Sweep};
use crate::units::{bytes, large, percent, seconds};
use crate::{Error, write_file};

const FIGURES: [&str; 10] = [
    "step_seconds",
    "peak_memory_bytes",
    "fits",
    "bytes_sent_per_device",
    "communication_seconds",
    "utilization",
    "tokens_per_second",
    "devices",
    "strategy",
    "uncosted",
];

impl Sweep {
    /// Writes one row for each point, under the keys of the JSON.
    pub fn write_csv(&self, path: &Path) -> Result<(), Error> {
        write_file(path, |out| {
            let mut csv = csv::Writer::from_writer(out);
            csv.write_record(self.names().chain(FIGURES).chain(["on_frontier", "error"]).map(as_text))?;
            for point in &self.points {
                let fields = serde_json::to_value(point).map_err(io::Error::other)?;
                let cell = |key: &str| match &fields[key] {
                    serde_json::Value::Null => String::new(),
                    serde_json::Value::String(text) => as_text(text),
                    other => other.to_string(),
                };
                let settings = point.options.iter().map(|(_, value)| as_text(value));
                csv.write_record(settings.chain(FIGURES.into_iter().chain(["on_frontier", "error"]).map(cell)))?;
            }
            csv.flush()
        })
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.points.iter().take(1).flat_map(|point| &point.options).map(|(name, _)| name.as_str())
    }
}

/// Keeps a spreadsheet from taking text for a formula.
fn as_text(text: &str) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text.into() }
}

impl Display for Sweep {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let has_tokens = self.points.iter().flat_map(|point| &point.outcome).any(|it| it.tokens_per_second.is_some());
        let figures = ["step", "peak", "sent", "utilization"].into_iter().chain(has_tokens.then_some("tokens/s"));
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header([""].into_iter().chain(self.names()).chain(figures).chain([""]));
        for (at, point) in self.points.iter().enumerate() {
            let cells = |it: &Outcome| {
                let (memory, sent) = (bytes(it.peak_memory_bytes as f64), bytes(it.bytes_sent_per_device as f64));
                let cells = [seconds(it.step_seconds), memory, sent, percent(it.utilization, 1.0)];
                cells.into_iter().chain(it.tokens_per_second.map(large)).collect()
            };
            let cells = point.outcome.as_ref().map_or_else(|| vec!["-".into(); 4 + usize::from(has_tokens)], cells);
            let settings = point.options.iter().map(|(_, value)| value.clone());
            let remark = remark(point, self.best == Some(at));
            table.add_row([(at + 1).to_string()].into_iter().chain(settings).chain(cells).chain([remark]));
        }
        writeln!(f, "{}", table.trim_fmt())
    }
}

fn remark(point: &Point, is_best: bool) -> String {
    let Some(outcome) = &point.outcome else { return format!("FAILED: {}", point.error.as_deref().unwrap_or("")) };
    let is_set = point.options.iter().any(|(name, _)| name == "parallel" || name == "mesh");
    let remarks = [
        is_best.then_some("BEST"),
        (!outcome.fits).then_some("does not fit"),
        (outcome.uncosted > 0).then_some("has uncosted ops"),
        (!is_set).then_some(outcome.strategy.as_str()),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
