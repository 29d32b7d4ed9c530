//! Names for places in the user's code.

use shardwright_graph::{Module, Origin, Source};
use shardwright_partitioner::Site;

use crate::places::place;

/// How many callers of a line are named.
const CALLERS: usize = 3;

/// The code that a module was exported from.
pub(super) struct Code<'a> {
    pub module: &'a Module,
    /// The frames that all ops share, such as the line that exports the step. They tell no two ops apart.
    shared: Vec<Source>,
}

impl<'a> Code<'a> {
    pub fn of(module: &'a Module) -> Self {
        let (mut shared, mut last) = (None::<Vec<Source>>, None);
        for function in module.functions.values() {
            function.body.walk(&mut |_, node| {
                let Some(source) = node.origin.source.filter(|&it| it.file.is_some() && last != Some(it)) else {
                    return;
                };
                last = Some(source);
                let frames = || source.users_frames();
                shared
                    .get_or_insert_with(|| frames().collect())
                    .retain(|it| frames().any(|own| is_same_line(&own, it)));
            });
        }
        Self { module, shared: shared.unwrap_or_default() }
    }

    /// The lines that lead to an op's own, nearest first.
    pub fn callers(&self, origin: Origin) -> Vec<String> {
        let frames = origin.source.iter().flat_map(|source| source.users_frames()).skip(1);
        let own = frames.filter(|frame| !self.shared.iter().any(|it| is_same_line(frame, it)));
        own.take(CALLERS).map(|frame| frame.to_string()).collect()
    }

    /// A site as the subject of a sentence.
    pub fn subject(&self, site: Site) -> String {
        let at = |origin: Origin| match self.callers(origin).first() {
            Some(caller) => format!("{} (from {caller})", place(origin)),
            None => place(origin),
        };
        match site {
            Site::Argument(index) => self.module.main().argument_label(index),
            Site::Result(index) => match self.module.main().results[index].name {
                Some(name) => format!("out{index} ({name})"),
                None => format!("out{index}"),
            },
            Site::Constraint(origin) => format!("the constraint at {}", at(origin)),
            Site::Manual(origin) => format!("the manual region at {}", at(origin)),
        }
    }
}

fn is_same_line(a: &Source, b: &Source) -> bool {
    (a.file, a.line) == (b.file, b.line)
}
