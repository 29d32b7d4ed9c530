//! The outer search: candidate plans are partitioned and simulated, and the best wins. `docs/search.md` has the rules.

mod classic;
mod contest;
mod program;
mod recipe;
mod roles;
mod sharder;
mod sizing;
mod summary;
#[cfg(test)]
mod tests;
mod variants;
mod watch;

pub(crate) use contest::{Candidate, Contest, Sharded};
pub(crate) use program::search;
pub(crate) use recipe::Recipe;
pub use sharder::{Proposal, Sharder};
pub(crate) use sizing::{Need, enough, grow};
pub use summary::{Enough, Estimate, Figures, RunnerUp, SearchSummary};
pub(crate) use variants::{Source, needs_microbatches};
pub use watch::{Progress, Watch};
