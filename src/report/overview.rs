//! The top of the report: warnings, the main figures, and how time and memory divide.

use crate::summary::and_more;
use crate::units::{bytes, count, flops, large, percent, seconds};
use crate::{Shortfall, Summary};

const UNCOSTED_SHOWN: usize = 10;

pub(super) struct Overview {
    /// The cluster, the mesh and the strategy.
    pub setting: Vec<String>,
    pub warnings: Vec<String>,
    pub cards: Vec<Card>,
    pub time: Vec<Part>,
    pub memory: Vec<Part>,
}

/// A figure in large type.
pub(super) struct Card {
    pub title: &'static str,
    pub figure: String,
    pub note: String,
}

/// A part of a stacked bar.
pub(super) struct Part {
    pub name: &'static str,
    /// A colour of the style sheet.
    pub colour: &'static str,
    pub amount: String,
    pub percent: f64,
}

impl Overview {
    pub fn of(summary: &Summary) -> Self {
        let mut setting = vec![summary.cluster.clone(), count(summary.devices, "device")];
        setting.extend(summary.mesh.iter().map(|(name, size)| format!("{name}={size}")));
        setting.extend(summary.search.iter().map(|search| search.strategy.clone()).filter(|words| !words.is_empty()));
        setting.extend(summary.slow.iter().map(|part| format!("slow: {part}")));

        let time = [
            ("matrix unit", "matrix", summary.time.matrix_seconds),
            ("vector unit", "vector", summary.time.vector_seconds),
            ("waiting for memory", "dma", summary.time.memory_seconds),
            ("waiting for collectives", "stall", summary.time.communication_seconds),
            ("bubble", "bubble", summary.time.bubble_seconds),
        ];
        let colours = ["matrix", "vector", "transfer", "dma", "collective", "bubble"];
        let memory = summary.memory.kinds().into_iter().zip(colours);
        let memory = memory.map(|((name, size), colour)| (name, colour, size as f64));
        Self {
            setting,
            warnings: warnings(summary),
            cards: cards(summary),
            time: parts(time, summary.step_seconds, seconds),
            memory: parts(memory, summary.peak_memory_bytes as f64, bytes),
        }
    }
}

fn warnings(summary: &Summary) -> Vec<String> {
    let shortfall = Shortfall::between(summary.peak_memory_bytes, summary.memory_limit_bytes);
    let mut warnings: Vec<_> = shortfall.iter().map(Shortfall::to_string).collect();
    if let Some(search) = &summary.search {
        warnings.extend(search.enough.iter().map(|enough| format!("to fit: {enough}")));
        warnings.extend(search.interrupted.then(|| "the search was interrupted".into()));
    }
    if !summary.uncosted.is_empty() {
        let shown = summary.uncosted.iter().take(UNCOSTED_SHOWN).cloned();
        let shown: Vec<_> = shown.chain(and_more(summary.uncosted.len(), UNCOSTED_SHOWN)).collect();
        warnings.push(format!("the time is a lower bound, without what is uncosted: {}", shown.join(", ")));
    }
    warnings
}

fn cards(summary: &Summary) -> Vec<Card> {
    let card = |title, figure, note| Card { title, figure, note };
    let peak = summary.peak_memory_bytes as f64;
    let room = match summary.memory_limit_bytes {
        Some(limit) => format!("{} of {} a device", percent(peak, limit as f64), bytes(limit as f64)),
        None => "a device, with no limit".into(),
    };
    let waiting = percent(summary.time.communication_seconds, summary.step_seconds);
    let work = flops((summary.matmul_flops_per_device + summary.kernel_flops_per_device) as f64);
    let sender = if summary.regions.len() > 1 { "the busiest" } else { "each" };
    let mut cards = vec![
        card("Step", seconds(summary.step_seconds), format!("{waiting} waiting for collectives")),
        card("Peak memory", bytes(peak), room),
        card("Compute", percent(summary.utilization, 1.0), format!("of the bf16 peak, {work}")),
        card("Traffic", bytes(summary.bytes_sent_per_device as f64), format!("sent by {sender} device")),
    ];
    cards.extend(summary.model.iter().map(|model| {
        let note = format!("{} model FLOPs utilization", percent(model.model_flops_utilization, 1.0));
        card("Tokens a second", large(model.tokens_per_second), note)
    }));
    cards
}

/// The parts that are large enough to see.
fn parts(
    amounts: impl IntoIterator<Item = (&'static str, &'static str, f64)>,
    whole: f64,
    unit: fn(f64) -> String,
) -> Vec<Part> {
    let part = |(name, colour, amount)| Part { name, colour, amount: unit(amount), percent: 100.0 * amount / whole };
    amounts.into_iter().filter(|&(.., amount)| amount > whole / 1000.0).map(part).collect()
}
