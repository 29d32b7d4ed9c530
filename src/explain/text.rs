//! An explanation for the terminal.

use std::fmt::{self, Display, Formatter};

use super::{CollectiveAccount, Explanation, PeakAccount, Remedy, Side, ValueAccount};
use crate::summary::and_more;
use crate::units::{bytes, change, count, seconds};

/// A step that keeps this share of its time is no faster.
const NO_GAIN: f64 = 0.999;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(peak) = &self.peak {
            return self.write_peak(f, peak);
        }
        self.values.iter().try_for_each(|value| writeln!(f, "{value}"))?;
        and_more(self.more_values, 0).into_iter().try_for_each(|more| writeln!(f, "{more}\n"))?;
        let exposed = seconds(self.collectives.iter().fold(0.0, |sum, row| sum + row.summary.exposed_seconds));
        match self.collectives.len() {
            0 if self.values.is_empty() => writeln!(f, "The plan has no collectives.")?,
            0 => writeln!(f, "No collective moves {}.", if self.values.len() == 1 { "it" } else { "them" })?,
            rows => {
                let (rows, step) = (count(rows, "collective"), seconds(self.step_seconds));
                writeln!(f, "The core waits {exposed} of the step's {step} for {rows}.")?;
                self.write_best_change(f)?;
            }
        }
        for (number, row) in (1..).zip(self.collectives.iter().take(self.top)) {
            self.write_collective(f, number, row)?;
        }
        and_more(self.collectives.len(), self.top).into_iter().try_for_each(|more| writeln!(f, "\n{more}; see --top"))
    }
}

impl Explanation {
    /// Most collectives are there for a reason, so the one change that is worth making comes first.
    fn write_best_change(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let remedies = || self.collectives.iter().flat_map(|row| &row.remedy);
        let gainful =
            remedies().filter(|it| it.figures.fits() && it.figures.step_seconds < NO_GAIN * self.step_seconds);
        match gainful.min_by(|a, b| a.figures.rank(&b.figures)) {
            Some(best) => {
                let step = change(self.step_seconds, best.figures.step_seconds, seconds);
                writeln!(f, "Best change: {}, for a step of {step}.", best.change)
            }
            None if remedies().next().is_some() => {
                writeln!(f, "None of the changes below gives a faster step that fits.")
            }
            None => Ok(()),
        }
    }

    fn write_collective(&self, f: &mut Formatter<'_>, number: usize, row: &CollectiveAccount) -> fmt::Result {
        let own = &row.summary;
        writeln!(f, "\n{number}. {} over {} at {}", own.kind, own.over, own.source)?;
        row.callers.iter().try_for_each(|caller| writeln!(f, "   from    {caller}"))?;
        let (exposed, total, sent) = (seconds(own.exposed_seconds), seconds(own.seconds), bytes(own.bytes_sent as f64));
        writeln!(f, "   costs   {exposed} exposed of {total}; {sent} sent in {}", count(own.runs as usize, "run"))?;
        match (&row.value, &row.held, &row.needed) {
            (Some(value), Some(held), Some(needed)) => {
                writeln!(f, "   moves   {value}\n   has     {held}\n   needs   {needed}")?;
            }
            _ => writeln!(f, "   because {}", own.reason)?,
        }
        let Some(Remedy { change: what, figures }) = &row.remedy else {
            return writeln!(f, "   change  none of the annotations removes it");
        };
        let step = change(self.step_seconds, figures.step_seconds, seconds);
        let memory = change(self.peak_memory_bytes as f64, figures.peak_memory_bytes as f64, bytes);
        let misfit = if figures.fits() { "" } else { ", which does not fit" };
        writeln!(f, "   change  {what}\n           The step then takes {step}, in {memory}{misfit}")
    }

    fn write_peak(&self, f: &mut Formatter<'_>, peak: &PeakAccount) -> fmt::Result {
        let limit = peak.limit_bytes.map(|limit| format!(" of {}", bytes(limit as f64))).unwrap_or_default();
        let (size, time, step) =
            (bytes(self.peak_memory_bytes as f64), seconds(peak.seconds), seconds(self.step_seconds));
        writeln!(f, "The peak is {size}{limit}, at {time} of the step's {step}.")?;
        writeln!(f, "{}", peak.memory.phrases().join(", "))?;
        for region in &peak.regions {
            writeln!(f, "  {}: {}", region.label(), bytes(region.peak_memory_bytes as f64))?;
        }
        peak.values.iter().try_for_each(|it| {
            writeln!(
                f,
                "\n{:>9}  {} {}\n           {}",
                bytes(it.value.bytes as f64),
                it.value.ty,
                it.value.name,
                it.why
            )
        })
    }
}

impl Display for Side {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.sharding, self.why)
    }
}

impl Display for ValueAccount {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {}\n   layout  {}", self.ty, self.name, self.sharding)?;
        writeln!(
            f,
            "   tile    {}, {}, on {}",
            self.tile,
            bytes(self.tile_bytes as f64),
            count(self.copies, "device")
        )?;
        self.splits.iter().try_for_each(|split| writeln!(f, "   split   {split}"))
    }
}
