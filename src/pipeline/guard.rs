//! Rewriting is priced on whole tensors, and cannot see what it does to fusion and to shardings. So an imported program
//! is also planned as it was written, and that plan is kept if it simulates faster.

use shardwright_cluster::ChipKind;
use shardwright_graph::Module;

use super::Pipeline;
use crate::{Cause, Figures, plan};

impl Pipeline<'_> {
    /// Keeps `input`, which rewriting has just replaced, unless there is no point in comparing the two.
    pub(super) fn remember(&mut self, input: Module) {
        let has_changed =
            self.rewriting.as_ref().is_some_and(|it| !it.rules.is_empty() || it.ops_after != it.ops_before);
        let may_change = has_changed || self.cluster.devices() > 1;
        // The `cpu` preset's times are only estimates.
        let is_timed = self.cluster.chip().kind != ChipKind::Cpu;
        self.unrewritten = (may_change && is_timed && self.step.is_none()).then_some(input);
    }

    /// Settles the shardings, and whether the program stays rewritten.
    pub(super) fn choose(mut self) -> Result<Self, Cause> {
        let Some(module) = self.unrewritten.take() else { return self.choose_shardings() };
        if self.saved.is_some() {
            return Self { module: Module { mesh: self.module.mesh, ..module }, ..self }.choose_shardings();
        }
        let mut plain = Pipeline { is_mesh_open: self.is_mesh_open, ..self.fork_with(module) };
        plain.options.watch.progress = None;
        plain.rewriting.iter_mut().for_each(|rewriting| rewriting.undone = true);
        let (rewritten, plain) = rayon::join(|| self.simulated(), || plain.simulated());
        Ok(match (rewritten?, plain) {
            ((rewritten, Some(figures)), Ok((plain, Some(better)))) if better.rank(&figures).is_lt() => {
                Self { options: crate::Options { watch: rewritten.options.watch, ..plain.options }, ..plain }
            }
            ((rewritten, _), _) => rewritten,
        })
    }

    /// Settles the shardings, and gives the figures of the plan if it can be made and timed.
    fn simulated(self) -> Result<(Self, Option<Figures>), Cause> {
        let mut next = self.choose_shardings()?;
        if next.chosen.is_none() {
            let mut trial = next.fork();
            if let Ok((trial, _)) = next.recipe.follow(&mut trial).and_then(|shardings| trial.try_out(shardings)) {
                (next.chosen, next.report) = (trial.chosen, trial.report);
                next.rewriting = trial.rewriting;
            }
        }
        let figures =
            next.partitioned().zip(next.report.as_ref()).map(|(module, report)| plan::figures(module, report));
        Ok((next, figures))
    }
}
