//! A sweep as a table, and as CSV.

use std::fmt::{self, Display, Formatter};
use std::io;
use std::path::Path;

use comfy_table::{Table, presets};

use super::{Point, Sweep};
use crate::Error;
use crate::units::{bytes, large, percent, seconds};

const FIGURES: [&str; 12] = [
    "step_seconds",
    "peak_memory_bytes",
    "fits",
    "bytes_sent_per_device",
    "communication_seconds",
    "utilization",
    "tokens_per_second",
    "devices",
    "chip_seconds",
    "tokens_per_second_per_chip",
    "strategy",
    "uncosted",
];

const SERVICE_FIGURES: [&str; 11] = [
    "first_token_seconds",
    "token_seconds",
    "tokens_per_second_per_chip",
    "requests_per_second",
    "largest_batch",
    "fits",
    "within_limits",
    "decode/batch",
    "decode/parallel",
    "decode/peak_memory_bytes",
    "prefill/parallel",
];

impl Sweep {
    /// Writes one row for each point, under the keys of the JSON.
    pub fn write_csv(&self, path: &Path) -> Result<(), Error> {
        self.inputs.write(path, |out| {
            let figures = if self.is_of_services() { &SERVICE_FIGURES[..] } else { &FIGURES };
            let keys = || figures.iter().copied().chain(["on_frontier", "error"]);
            let mut csv = csv::Writer::from_writer(out);
            csv.write_record(self.names().chain(keys()).map(as_text))?;
            for point in &self.points {
                let fields = serde_json::to_value(point).map_err(io::Error::other)?;
                let cell = |key: &str| match fields.pointer(&format!("/{key}")).unwrap_or_default() {
                    serde_json::Value::Null => String::new(),
                    serde_json::Value::String(text) => as_text(text),
                    other => other.to_string(),
                };
                let settings = point.options.iter().map(|(_, value)| as_text(value));
                csv.write_record(settings.chain(keys().map(cell)))?;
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
        let figures = match self.is_of_services() {
            true => &["first token", "each token", "tokens/s/chip", "decoding", "largest batch"][..],
            false if has_tokens => &["step", "peak", "sent", "utilization", "tokens/s", "tokens/s/chip"],
            false => &["step", "peak", "sent", "utilization", "chip time"],
        };
        let mut table = Table::new();
        let header = [""].into_iter().chain(self.names()).chain(figures.iter().copied()).chain([""]);
        table.load_preset(presets::NOTHING).set_header(header);
        for (at, point) in self.points.iter().enumerate() {
            let (mut cells, remarks) = describe(point);
            cells.resize(figures.len(), "-".into());
            let remarks: Vec<_> = (self.best == Some(at)).then(|| "BEST".into()).into_iter().chain(remarks).collect();
            let settings = point.options.iter().map(|(_, value)| value.clone());
            table.add_row([(at + 1).to_string()].into_iter().chain(settings).chain(cells).chain([remarks.join("; ")]));
        }
        writeln!(f, "{}", table.trim_fmt())
    }
}

/// A point's figures, and remarks on it.
fn describe(point: &Point) -> (Vec<String>, Vec<String>) {
    let (cells, fits, caveat, strategy) = match (&point.outcome, &point.service) {
        (Some(it), _) => {
            let (memory, sent) = (bytes(it.peak_memory_bytes as f64), bytes(it.bytes_sent_per_device as f64));
            let cells = [seconds(it.step_seconds), memory, sent, percent(it.utilization, 1.0)];
            let rates = match it.tokens_per_second.zip(it.tokens_per_second_per_chip) {
                Some((all, each)) => vec![large(all), large(each)],
                None => vec![seconds(it.chip_seconds)],
            };
            let cells = cells.into_iter().chain(rates).collect();
            (cells, it.fits, (it.uncosted > 0).then_some("has uncosted ops"), &it.strategy)
        }
        (_, Some(it)) => {
            let mut cells =
                vec![seconds(it.first_token_seconds), seconds(it.token_seconds), large(it.tokens_per_second_per_chip)];
            cells.extend([it.decode.batch, it.largest_batch].map(|batch| batch.to_string()));
            (cells, it.fits, (!it.within_limits).then_some("over the limit"), &it.decode.parallel)
        }
        _ => return (Vec::new(), point.error.iter().map(|error| format!("FAILED: {error}")).collect()),
    };
    let is_set = point.options.iter().any(|(name, _)| name == "parallel" || name == "mesh");
    let remarks = [(!fits).then_some("does not fit"), caveat, (!is_set).then_some(strategy.as_str())];
    (cells, remarks.into_iter().flatten().filter(|it| !it.is_empty()).map(String::from).collect())
}
