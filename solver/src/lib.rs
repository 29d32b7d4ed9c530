//! A solver for cost networks with a memory limit over time.
//!
//! Each variable takes one of its choices. A choice has a cost, an edge has a cost for each pair of choices, and a
//! choice may use memory during intervals of time. [`solve`] looks for the cheapest choices whose usage stays within
//! the limit at every moment, and proves a lower bound. `docs/solver.md` describes the method.
//!
//! ```
//! use shardwright_solver::{Budget, Problem, solve};
//!
//! let mut problem = Problem::default();
//! let (first, second) = (problem.add_variable(vec![0, 4]), problem.add_variable(vec![0, 1]));
//! let disagreement = problem.add_table(2, 2, vec![0, 5, 5, 0]);
//! problem.add_edge(first, second, disagreement, 1);
//! problem.add_usage(first, &[8, 2], Some(0..2));
//! problem.add_usage(second, &[8, 2], Some(1..3));
//! problem.set_limit(10);
//!
//! let solution = solve(&problem, &Budget { work: 1_000_000, ..Budget::UNLIMITED });
//! assert_eq!((solution.choices, solution.cost, solution.peak), (vec![1, 1], 5, 4));
//! ```

mod assignment;
mod branch;
mod budget;
mod contest;
mod dual;
mod fuse;
mod generate;
mod load;
mod matrix;
mod memory;
mod messages;
mod neighbourhood;
mod network;
mod prices;
mod problem;
mod projection;
mod reduce;
mod search;
mod solve;

pub use budget::{Budget, StopReason};
pub use contest::{FormatError, read_contest};
pub use generate::training_step;
pub use problem::{Cost, FORBIDDEN, Problem, Table, Variable};
pub use solve::{Solution, solve};
