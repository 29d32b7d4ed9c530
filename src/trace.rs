//! A plan's step for other tools: a timeline in Chrome's JSON for Perfetto, and Chakra traces for ASTRA-sim.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Map, Value, json};
use shardwright_graph::Type;
use shardwright_simulator::{Activity, Slice, Task, TaskKind, Timeline, Track};

use crate::output::write_folder;
use crate::places::place;
use crate::plan::describe_groups;
use crate::{Cause, Error, Plan};

const MEMORY_POINTS: usize = 2000;

/// The events of a trace, as they are written.
struct Events<'a> {
    out: &'a mut dyn Write,
    is_first: bool,
}

impl Plan {
    /// Writes the step's timeline to a file that Perfetto opens, whole or not at all.
    pub fn write_trace(&self, path: &Path) -> Result<(), Error> {
        self.inputs.write(path, |out| {
            out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
            self.write_events(&mut Events { out, is_first: true })?;
            out.write_all(b"\n]}\n")
        })
    }

    /// Writes `step.N.et` for each device N and `groups.json` to `folder`, which is made if need be. All are written
    /// or none, and the traces of further devices that were there are removed.
    pub fn write_chakra(&self, folder: &Path) -> Result<(), Error> {
        let chakra = self.report.chakra(self.module.mesh.devices()).map_err(Cause::from)?;
        let groups: Map<_, _> = chakra.groups().map(|(name, ranks)| (name, ranks.into())).collect();
        write_folder(folder, &self.inputs, ["step.", ".et"], |draft| {
            for rank in 0..chakra.ranks() {
                draft.add(&format!("step.{rank}.et"), |out| chakra.write(rank, &label, out))?;
            }
            draft.add("groups.json", |out| writeln!(out, "{}", Value::from(groups)))
        })
    }

    fn write_events(&self, events: &mut Events) -> io::Result<()> {
        let Timeline { regions, flows } = self.report.timeline();
        let tracks = |slices: &Vec<Slice>| slices.iter().map(|slice| slice.track).collect::<BTreeSet<_>>();
        let tracks: Vec<Vec<Track>> = regions.iter().map(|slices| tracks(slices).into_iter().collect()).collect();
        // Perfetto takes zero for the idle task, and a thread's number must not be that of a process or another thread.
        let stride = tracks.iter().map(Vec::len).max().unwrap_or(0) + 1;
        let process = |region: usize| region * stride + 1;
        let thread =
            |region: usize, track| process(region) + 1 + tracks[region].partition_point(|&other| other < track);

        for (region, slices) in regions.iter().enumerate() {
            let pid = process(region);
            let name = self.region_name(region);
            events.add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
            for &track in &tracks[region] {
                let (tid, name) = (thread(region, track), track_name(track));
                events
                    .add(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
            }
            // Of slices that begin together, the outer must come first.
            let mut slices: Vec<_> = slices.iter().collect();
            slices.sort_by_key(|slice| (nanoseconds(slice.start), Reverse(nanoseconds(slice.end))));
            for slice in slices {
                let (start, end) = (nanoseconds(slice.start), nanoseconds(slice.end));
                let (category, name, args) = self.describe(slice);
                events.add(json!({
                    "ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread(region, slice.track),
                    "ts": microseconds(start), "dur": microseconds(end - start), "args": args,
                }))?;
            }
            for point in self.report.memory_over_time(region, MEMORY_POINTS) {
                let ts = microseconds(nanoseconds(point.seconds));
                events
                    .add(json!({"ph": "C", "name": "memory", "pid": pid, "ts": ts, "args": {"bytes": point.bytes}}))?;
            }
        }
        for (id, ends) in flows.into_iter().enumerate() {
            let [from, to] = ends.map(|(region, slice)| &regions[region][slice]);
            // An end binds to the slice that is open at its time, and an arrow cannot point back.
            let times = [nanoseconds(from.start), nanoseconds(to.end).saturating_sub(1)];
            if times[0] > times[1] || [from, to].iter().any(|slice| nanoseconds(slice.start) == nanoseconds(slice.end))
            {
                continue;
            }
            for (at, (phase, slice)) in [("s", from), ("f", to)].into_iter().enumerate() {
                let region = ends[at].0;
                events.add(json!({
                    "ph": phase, "bp": "e", "cat": "wait", "name": "wait", "id": id + 1,
                    "pid": process(region), "tid": thread(region, slice.track), "ts": microseconds(times[at]),
                }))?;
            }
        }
        Ok(())
    }

    pub(crate) fn region_name(&self, region: usize) -> String {
        match self.summary.regions.get(region) {
            Some(summary) => format!("region {region}: {}", summary.label()),
            None => format!("each device of {}", self.summary.cluster),
        }
    }

    /// The category, the name and the details of a slice.
    pub(crate) fn describe(&self, slice: &Slice) -> (&'static str, String, Value) {
        match slice.activity {
            Activity::Work(task) => (task.kind.name(), label(&task), self.details(&task, slice)),
            Activity::Stall(task) => ("stall", format!("wait for {}", label(&task)), json!({})),
            Activity::Loop(trips) => ("loop", format!("loop of {trips}"), json!({"trips": trips})),
            Activity::Iterations(count) => {
                ("iterations", format!("{count} more like it"), json!({"iterations": count}))
            }
            Activity::Piece(piece) => ("piece", format!("piece p{piece}"), json!({"critical": slice.is_critical})),
            Activity::Idle => ("stall", "done".into(), json!({})),
        }
    }

    fn details(&self, task: &Task, slice: &Slice) -> Value {
        let (mesh, mut details) = (&self.module.mesh, json!({"critical": slice.is_critical}));
        // The slice on the core or in the queue has the rest.
        if matches!(slice.track, Track::Unit(_)) {
            return details;
        }
        match task.kind {
            TaskKind::Collective(collective, bytes) => {
                details["over"] = describe_groups(mesh, collective.groups).into();
                details["bytes"] = bytes.into();
            }
            TaskKind::Message(bytes) => details["bytes"] = bytes.into(),
            TaskKind::Kernel | TaskKind::Transfer => {}
        }
        if let Some(reason) = task.origin.reason {
            details["reason"] = reason.describe(mesh).into();
        }
        if !task.arguments.is_empty() {
            details["types"] = task.arguments.iter().map(Type::to_string).collect::<Vec<_>>().join(", ").into();
        }
        task.busy()
            .for_each(|(unit, seconds)| details[format!("{unit}_us")] = (nanoseconds(seconds) as f64 / 1e3).into());
        details
    }
}

impl Events<'_> {
    fn add(&mut self, event: Value) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_first) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut *self.out, &event)?)
    }
}

fn label(task: &Task) -> String {
    format!("{} at {}", task.op, place(task.origin))
}

pub(crate) fn track_name(track: Track) -> String {
    match track {
        Track::Core => "core".into(),
        Track::Unit(unit) => unit.to_string(),
        Track::Queue(number) => format!("queue {number}"),
        Track::Messages(to) => format!("to region {to}"),
    }
}

/// Perfetto counts whole nanoseconds. Rounding each end, and never a length, keeps slices nested.
fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
}

/// Perfetto may multiply by a thousand and truncate. A nanosecond lost that way makes slices overlap, and it drops those.
fn microseconds(nanoseconds: u64) -> f64 {
    let nearest = nanoseconds as f64 / 1e3;
    if nearest * 1e3 < nanoseconds as f64 { nearest.next_up() } else { nearest }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_come_back_whether_they_are_rounded_or_truncated() {
        for nanoseconds in (0..5000).chain(123_456_789_000..123_456_794_000) {
            let read = json!(microseconds(nanoseconds)).to_string().parse::<f64>().unwrap() * 1e3;
            assert_eq!([read as u64, read.round() as u64], [nanoseconds; 2]);
        }
    }
}
