//! Schedules: the order in which each stage works through its chunks and microbatches.
//!
//! A schedule is a TOML file. It either gives the orders, or the parameters from which one rule makes them: a stage
//! runs some forward passes ahead, then forward and backward passes in turn, then the backward passes that are left.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

const BUILT_IN: [(&str, &str); 4] = [
    ("gpipe", include_str!("schedules/gpipe.toml")),
    ("1f1b", include_str!("schedules/1f1b.toml")),
    ("interleaved", include_str!("schedules/interleaved.toml")),
    ("zero-bubble", include_str!("schedules/zero-bubble.toml")),
];

/// A rule for the order of each stage's tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// One line about it.
    pub description: String,
    rule: Rule,
}

/// The size of a pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The number of stages.
    pub stages: usize,
    /// The chunks in each. Chunk `c` is on stage `c % stages`.
    pub interleave: usize,
    /// The number of microbatches.
    pub microbatches: usize,
}

/// A part of a chunk's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// What the loss depends on.
    Forward,
    /// The rest, or with a weight pass, only what the chunk before waits for.
    Backward,
    /// What no other chunk waits for: the gradients of the weights.
    Weights,
}

/// One pass over one chunk for one microbatch. It is written as in `F2.7`: the pass, the chunk and the microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// The part of the work.
    pub pass: Pass,
    /// The chunk, counted from the first layers.
    pub chunk: usize,
    /// The microbatch.
    pub microbatch: usize,
}

/// Why a schedule was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum ScheduleError {
    #[error("there is no such schedule; give FILE.toml or one of {}", BUILT_IN.map(|(name, _)| name).join(", "))]
    Unknown,
    #[error("{0}")]
    Toml(String),
    #[error("give either `orders`, or `warmup` as a number or \"all\" and perhaps `weight_delay`")]
    Keys,
    #[error("`{0}` is not a task; write F, B or W, the chunk and the microbatch, as in `F2.7`")]
    Syntax(String),
    #[error("{microbatches} microbatches x {chunks} chunks are not between 1 and {MOST_TASKS}")]
    Size { microbatches: usize, chunks: usize },
    #[error("there are {given} orders for {stages} stages")]
    Orders { given: usize, stages: usize },
    #[error("{task} is outside the {chunks} chunks and {microbatches} microbatches")]
    Outside { task: Task, chunks: usize, microbatches: usize },
    #[error("{task} is in the order of stage {stage}, but its chunk is on stage {home}")]
    Misplaced { task: Task, stage: usize, home: usize },
    #[error("{0} is there twice")]
    Repeated(Task),
    #[error("{0} does not follow the microbatch before it; each pass of a chunk takes them in turn")]
    Early(Task),
    #[error("{0} is missing")]
    Missing(Task),
    #[error("the orders cannot run: on stage {stage}, {task} waits for {awaited} forever")]
    Deadlock { stage: usize, task: Task, awaited: Task },
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rule {
    Alternate {
        /// The forward passes that a stage runs ahead for each later stage.
        warmup: usize,
        /// The backward passes that a weight pass waits for each earlier stage, if it is a pass of its own.
        weight_delay: Option<usize>,
    },
    Explicit(Vec<Vec<Task>>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    description: String,
    warmup: Option<toml::Value>,
    weight_delay: Option<usize>,
    orders: Option<Vec<String>>,
}

/// The most forward passes in a step, which keeps the tables of tasks within memory.
const MOST_TASKS: usize = 1 << 22;
/// The warm-up that leaves no forward pass for later.
const ALL: usize = usize::MAX;

impl Schedule {
    /// The names of the built-in schedules.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|&(name, _)| name)
    }

    /// A built-in schedule.
    pub fn named(name: &str) -> Result<Self, ScheduleError> {
        let found = BUILT_IN.iter().find(|(other, _)| other.eq_ignore_ascii_case(name));
        Self::from_toml(found.ok_or(ScheduleError::Unknown)?.1)
    }

    /// The schedule that a file describes.
    pub fn from_toml(text: &str) -> Result<Self, ScheduleError> {
        let File { description, warmup, weight_delay, orders } =
            toml::from_str(text).map_err(|error| ScheduleError::Toml(error.to_string().trim_end().into()))?;
        let rule = match (warmup, orders) {
            (Some(warmup), None) => {
                let number = warmup.as_integer().and_then(|number| number.try_into().ok());
                let warmup = number.or((warmup.as_str() == Some("all")).then_some(ALL));
                Rule::Alternate { warmup: warmup.ok_or(ScheduleError::Keys)?, weight_delay }
            }
            (None, Some(orders)) if weight_delay.is_none() => {
                let tasks = |order: &String| order.split_whitespace().map(str::parse).collect();
                Rule::Explicit(orders.iter().map(tasks).collect::<Result<_, _>>()?)
            }
            _ => return Err(ScheduleError::Keys),
        };
        Ok(Self { description, rule })
    }

    /// Whether the gradients of the weights are a pass of their own.
    pub(crate) fn has_weight_pass(&self) -> bool {
        match &self.rule {
            Rule::Alternate { weight_delay, .. } => weight_delay.is_some(),
            Rule::Explicit(orders) => orders.iter().flatten().any(|task| task.pass == Pass::Weights),
        }
    }

    /// The tasks of each stage, in order. They hold every task once, and can run.
    pub fn orders(&self, extent: Extent) -> Result<Vec<Vec<Task>>, ScheduleError> {
        let (microbatches, chunks) = (extent.microbatches, extent.chunks());
        if !(1..=MOST_TASKS).contains(&microbatches.saturating_mul(chunks)) {
            return Err(ScheduleError::Size { microbatches, chunks });
        }
        let orders = match self.rule {
            Rule::Alternate { warmup, weight_delay } => {
                (0..extent.stages).map(|stage| alternate(extent, stage, warmup, weight_delay)).collect()
            }
            Rule::Explicit(ref orders) => orders.clone(),
        };
        check_complete(&orders, extent, self.has_weight_pass())?;
        replay(&orders, extent, |_| 1)?;
        Ok(orders)
    }

    /// The most forward passes whose activations one stage holds at once.
    pub fn most_held(&self, extent: Extent) -> Result<usize, ScheduleError> {
        Ok(self.orders(extent)?.iter().map(|order| self.held(order)).max().unwrap_or(0))
    }

    fn held(&self, order: &[Task]) -> usize {
        let last = if self.has_weight_pass() { Pass::Weights } else { Pass::Backward };
        let hold = |held: &mut usize, task: &Task| {
            *held = *held + usize::from(task.pass == Pass::Forward) - usize::from(task.pass == last);
            Some(*held)
        };
        order.iter().scan(0, hold).max().unwrap_or(0)
    }
}

impl Extent {
    fn chunks(self) -> usize {
        self.stages.saturating_mul(self.interleave)
    }

    /// The length of a table with an entry for each task.
    fn task_bound(self) -> usize {
        Pass::ALL.len() * self.chunks() * self.microbatches
    }

    fn index(self, task: Task) -> usize {
        (task.pass as usize * self.chunks() + task.chunk) * self.microbatches + task.microbatch
    }
}

impl Pass {
    const ALL: [Self; 3] = [Self::Forward, Self::Backward, Self::Weights];

    fn letter(self) -> char {
        ['F', 'B', 'W'][self as usize]
    }
}

impl Task {
    /// The task that must end before this one starts. All others that it needs end before that one.
    fn awaited(self, chunks: usize) -> Option<Self> {
        Some(match self.pass {
            Pass::Forward => Self { chunk: self.chunk.checked_sub(1)?, ..self },
            Pass::Backward if self.chunk + 1 == chunks => Self { pass: Pass::Forward, ..self },
            Pass::Backward => Self { chunk: self.chunk + 1, ..self },
            Pass::Weights => Self { pass: Pass::Backward, ..self },
        })
    }
}

impl FromStr for Task {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        let read = |pass: Pass| {
            let (chunk, microbatch) = text.strip_prefix(pass.letter())?.split_once('.')?;
            Some(Self { pass, chunk: chunk.parse().ok()?, microbatch: microbatch.parse().ok()? })
        };
        Pass::ALL.into_iter().find_map(read).ok_or_else(|| ScheduleError::Syntax(text.into()))
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.{}", self.pass.letter(), self.chunk, self.microbatch)
    }
}

fn alternate(extent: Extent, stage: usize, warmup: usize, weight_delay: Option<usize>) -> Vec<Task> {
    let Extent { stages, interleave, microbatches } = extent;
    // A round of microbatches goes through one chunk before the stage turns to its next. With a microbatch for each
    // stage in it, the first is back from the last stage by then.
    let rounds = (microbatches / stages).max(1);
    let round = |number: usize| number * microbatches / rounds..(number + 1) * microbatches / rounds;
    let visits = (0..rounds).flat_map(|at| (0..interleave).flat_map(move |group| round(at).map(move |m| (group, m))));
    let visits: Vec<(usize, usize)> = visits.collect();
    let task = |pass, number: usize| {
        let (group, microbatch) = *visits.get(number)?;
        let group = if pass == Pass::Forward { group } else { interleave - 1 - group };
        Some(Task { pass, chunk: group * stages + stage, microbatch })
    };

    let for_stages = if warmup == ALL { ALL } else { warmup.saturating_mul(stages - 1 - stage) };
    let ahead = for_stages.saturating_add((interleave - 1) * microbatches.div_ceil(rounds)).min(visits.len());
    let behind = weight_delay.map(|delay| delay.saturating_mul(stage).min(visits.len()));
    let mut order: Vec<_> = (0..ahead).filter_map(|number| task(Pass::Forward, number)).collect();
    for number in 0..visits.len() + behind.unwrap_or(0) {
        order.extend(task(Pass::Forward, number + ahead));
        order.extend(task(Pass::Backward, number));
        order.extend(behind.and_then(|behind| task(Pass::Weights, number.checked_sub(behind)?)));
    }
    order
}

fn check_complete(orders: &[Vec<Task>], extent: Extent, has_weight_pass: bool) -> Result<(), ScheduleError> {
    let (stages, chunks, microbatches) = (extent.stages, extent.chunks(), extent.microbatches);
    if orders.len() != stages {
        return Err(ScheduleError::Orders { given: orders.len(), stages });
    }
    let mut seen = vec![false; extent.task_bound()];
    for (stage, order) in orders.iter().enumerate() {
        for &task in order {
            if task.chunk >= chunks || task.microbatch >= microbatches {
                return Err(ScheduleError::Outside { task, chunks, microbatches });
            } else if task.chunk % stages != stage {
                return Err(ScheduleError::Misplaced { task, stage, home: task.chunk % stages });
            } else if std::mem::replace(&mut seen[extent.index(task)], true) {
                return Err(ScheduleError::Repeated(task));
            } else if task.microbatch > 0 && !seen[extent.index(task) - 1] {
                return Err(ScheduleError::Early(task));
            }
        }
    }
    let passes = Pass::ALL.into_iter().filter(|&pass| has_weight_pass || pass != Pass::Weights);
    let work = passes.flat_map(|pass| (0..chunks).map(move |chunk| (pass, chunk)));
    let mut tasks =
        work.flat_map(|(pass, chunk)| (0..microbatches).map(move |microbatch| Task { pass, chunk, microbatch }));
    tasks.find(|&task| !seen[extent.index(task)]).map_or(Ok(()), |task| Err(ScheduleError::Missing(task)))
}

/// The time at which the last stage ends, if each task starts as soon as it can.
fn replay(orders: &[Vec<Task>], extent: Extent, time: impl Fn(Pass) -> usize) -> Result<usize, ScheduleError> {
    let mut ends: Vec<Option<usize>> = vec![None; extent.task_bound()];
    let (mut done, mut clocks) = (vec![0; orders.len()], vec![0; orders.len()]);
    loop {
        let (mut has_moved, mut stuck) = (false, None);
        for (stage, order) in orders.iter().enumerate() {
            while let Some(&task) = order.get(done[stage]) {
                if let Some(awaited) = task.awaited(extent.chunks()) {
                    let Some(end) = ends[extent.index(awaited)] else {
                        stuck.get_or_insert(ScheduleError::Deadlock { stage, task, awaited });
                        break;
                    };
                    clocks[stage] = end.max(clocks[stage]);
                }
                clocks[stage] += time(task.pass);
                ends[extent.index(task)] = Some(clocks[stage]);
                done[stage] += 1;
                has_moved = true;
            }
        }
        match stuck {
            None => return Ok(clocks.into_iter().max().unwrap_or(0)),
            Some(deadlock) if !has_moved => return Err(deadlock),
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The idle time of a stage, and the most forward passes that each stage holds.
    fn measure(name: &str, extent: Extent, times: [usize; 3]) -> (usize, Vec<usize>) {
        let schedule = Schedule::named(name).unwrap();
        let orders = schedule.orders(extent).unwrap();
        let time = |pass| times[pass as usize];
        let busy: usize = orders[0].iter().map(|task| time(task.pass)).sum();
        let live = orders.iter().map(|order| schedule.held(order)).collect();
        (replay(&orders, extent, time).unwrap() - busy, live)
    }

    fn check(toml: &str, microbatches: usize) -> String {
        let extent = Extent { stages: 2, interleave: 1, microbatches };
        match Schedule::from_toml(toml).and_then(|schedule| schedule.orders(extent)) {
            Ok(orders) => {
                let line = |order: &Vec<Task>| Vec::from_iter(order.iter().map(Task::to_string)).join(" ");
                Vec::from_iter(orders.iter().map(line)).join(" | ")
            }
            Err(error) => error.to_string(),
        }
    }

    /// Narayanan et al. (arXiv:2104.04473) for the first three, and Qi et al. (arXiv:2401.10241) for ZB-H1.
    #[test]
    fn bubbles_and_live_activations_have_their_closed_forms() {
        for (p, m) in [(2, 4), (3, 9), (4, 8), (8, 24), (8, 192)] {
            let extent = |interleave| Extent { stages: p, interleave, microbatches: m };
            let each = |live: &dyn Fn(usize) -> usize| Vec::from_iter((0..p).map(live));
            assert_eq!(measure("gpipe", extent(1), [1, 2, 0]), (3 * (p - 1), vec![m; p]));
            assert_eq!(measure("1f1b", extent(1), [1, 2, 0]), (3 * (p - 1), each(&|s| p - s)));
            for v in [2, 3] {
                // A chunk takes 1/v of a stage's time, so the same number of units is 1/v of the bubble.
                let live = each(&|s| v * p + p - 1 - 2 * s);
                assert_eq!(measure("interleaved", extent(v), [1, 2, 0]), (3 * (p - 1), live));
            }
            for [f, b, w] in [[1, 1, 1], [3, 4, 2]] {
                let bubble = (p - 1) * (f + b - w);
                assert_eq!(measure("zero-bubble", extent(1), [f, b, w]), (bubble, vec![p; p]));
            }
        }
    }

    #[test]
    fn built_in_schedules_run_at_any_size() {
        for name in Schedule::names() {
            let schedule = Schedule::named(name).unwrap();
            for (stages, interleave) in (1..7).flat_map(|stages| (1..4).map(move |interleave| (stages, interleave))) {
                for extent in (1..20).map(|microbatches| Extent { stages, interleave, microbatches }) {
                    assert_eq!(schedule.orders(extent).err(), None, "{name} {extent:?}");
                }
            }
        }
    }

    #[test]
    fn files_give_parameters_or_orders() {
        assert_eq!(check("warmup = 1", 2), "F0.0 F0.1 B0.0 B0.1 | F1.0 B1.0 F1.1 B1.1");
        assert_eq!(
            check("warmup = 0\nweight_delay = 1", 2),
            "F0.0 B0.0 W0.0 F0.1 B0.1 W0.1 | F1.0 B1.0 F1.1 B1.1 W1.0 W1.1"
        );
        assert_eq!(check("orders = ['F0.0 B0.0', 'F1.0 B1.0']", 1), "F0.0 B0.0 | F1.0 B1.0");
    }

    #[test]
    fn bad_files_are_refused() {
        let cases = [
            ("", "give either"),
            ("warmup = -1", "give either"),
            ("warm_up = 1", "unknown field `warm_up`"),
            ("orders = ['F0']", "`F0` is not a task"),
            ("orders = ['F0.0 B0.0']", "there are 1 orders for 2 stages"),
            ("orders = ['F0.0 B0.1', '']", "B0.1 is outside the 2 chunks and 1 microbatches"),
            ("orders = ['F1.0', '']", "F1.0 is in the order of stage 0, but its chunk is on stage 1"),
            ("orders = ['F0.0 F0.0', '']", "F0.0 is there twice"),
            ("orders = ['F0.0 B0.0 W0.0', 'F1.0 B1.0']", "W1.0 is missing"),
            ("orders = ['F0.0 B0.0', 'B1.0 F1.0']", "on stage 0, B0.0 waits for B1.0 forever"),
        ];
        assert!(check("orders = ['F0.1 F0.0', '']", 2).contains("F0.1 does not follow the microbatch before it"));
        for (toml, expected) in cases {
            assert!(check(toml, 1).contains(expected), "{}", check(toml, 1));
        }
    }
}
