//! The event model of a whole step. Each kernel is timed once, however often it runs.

use cranelift_entity::{EntityRef, PrimaryMap, SecondaryMap};

use crate::contention::{Contention, taken_share};
use crate::early::Lead;
use crate::events::time_kernel;
use crate::recording::{Event, Log, Site};
use crate::*;

/// Times `program`. Without `skip` it goes through every iteration, to the same result.
pub(crate) fn time_program(program: &Program, machine: &Machine, skip: bool) -> Result<Report, SimulateError> {
    play(program, machine, skip, Log(None))
}

/// Like [`time_program`]. If `log` keeps events, the report has them as its recording.
pub(crate) fn play(program: &Program, machine: &Machine, skip: bool, log: Log) -> Result<Report, SimulateError> {
    let mut times =
        program.kernels.values().map(|kernel| time_kernel(kernel, machine, skip)).collect::<Result<_, _>>()?;
    crate::network::retime(program, machine, &mut times);
    let (totals, contention) = Default::default();
    let clock = Clock { lead: Lead::new(program, machine), ..Clock::default() };
    let mut sequencer = Sequencer { program, machine, times: &times, skip, clock, totals, contention, log };
    sequencer.run(&program.steps, 1)?;
    while let Some(&Flight { exchange, .. }) = sequencer.clock.in_flight.first() {
        sequencer.run(&[Step::Await(exchange)], 1)?;
    }
    if sequencer.clock.now == u64::MAX {
        return Err(SimulateError::TooLong);
    }
    let recording = sequencer.log.0.take().map(|events| Recording::new(program, machine, &times, events));
    Ok(Report { history: recording.map(History::of_program).unwrap_or_default(), ..sequencer.report(machine) })
}

struct Sequencer<'a> {
    program: &'a Program,
    machine: &'a Machine<'a>,
    times: &'a PrimaryMap<KernelId, KernelTime>,
    skip: bool,
    clock: Clock,
    totals: Totals,
    contention: Contention,
    log: Log,
}

#[derive(Clone, Default, PartialEq)]
struct Clock {
    now: u64,
    /// When each link is free. Collectives take a link in the order in which they start.
    free: [u64; Unit::ALL.len()],
    /// The collectives that have not been awaited, in the order in which they started.
    in_flight: Vec<Flight>,
    lead: Lead,
}

#[derive(Clone, Copy, PartialEq)]
struct Flight {
    exchange: ExchangeId,
    start: u64,
    end: u64,
    /// Its share of what kernels also need.
    share: f64,
}

#[derive(Default)]
struct Totals {
    kernel_runs: SecondaryMap<KernelId, u64>,
    exchange_runs: SecondaryMap<ExchangeId, u64>,
    exposed: SecondaryMap<ExchangeId, u64>,
    started: Vec<ExchangeId>,
    /// The cycles that kernels lose to the collectives beside them.
    contended: u64,
    /// Those that they save by operands that are in the scratchpad already.
    saved: u64,
}

impl Sequencer<'_> {
    /// Runs `steps` once, and counts them `weight` times in the totals.
    fn run(&mut self, steps: &[Step], weight: u64) -> Result<(), SimulateError> {
        let count = |total: &mut u64, amount: u64| *total = total.saturating_add(amount.saturating_mul(weight));
        for step in steps {
            let Self { program, machine, clock, totals, log, .. } = self;
            let before = clock.now;
            match *step {
                Step::Run(ref launch) => {
                    let alone = before..before.saturating_add(self.times[launch.kernel].cycles);
                    let beside = clock.in_flight.iter().map(|flight| (flight.share, flight.start..flight.end));
                    let cycles = self.contention.cycles((program, machine), launch.kernel, alone.clone(), beside)?;
                    let saved =
                        clock.lead.run(launch, &self.times[launch.kernel], clock.taken_share(), program, machine);
                    clock.now = before.saturating_add(cycles - saved);
                    count(&mut totals.contended, before.saturating_add(cycles) - alone.end);
                    count(&mut totals.saved, saved);
                    count(&mut totals.kernel_runs[launch.kernel], 1);
                    log.note(|| Event::Ran { site: Site::of(launch), start: before, end: clock.now });
                }
                Step::Start(exchange) => {
                    let time = &self.times[program.exchanges[exchange].launch.kernel];
                    let share = taken_share(&program.exchanges[exchange], time, machine);
                    let (start, end) = clock.start(exchange, time, share);
                    log.note(|| Event::Started { exchange, issued: before, start, end });
                    if totals.exchange_runs[exchange] == 0 {
                        totals.started.push(exchange);
                    }
                    count(&mut totals.exchange_runs[exchange], 1);
                }
                Step::Await(exchange) => {
                    let at = clock.in_flight.iter().position(|flight| flight.exchange == exchange);
                    let share = clock.taken_share();
                    let end = clock.in_flight.remove(at.ok_or(SimulateError::NeverStarted(exchange.index()))?).end;
                    clock.lead.gain(end.saturating_sub(clock.now), share);
                    count(&mut totals.exposed[exchange], end.saturating_sub(clock.now));
                    clock.now = clock.now.max(end);
                    log.note(|| Event::Awaited { exchange, start: before, end: clock.now });
                }
                Step::Repeat(trips, ref body) => self.enter(trips, body, weight)?,
                Step::Control(ref control) => {
                    let mut taken = control.blocks.iter().filter(|(runs, _)| *runs > 0);
                    taken.try_for_each(|(runs, block)| self.enter(*runs, block, weight))?;
                }
            }
        }
        Ok(())
    }

    fn enter(&mut self, trips: u64, body: &[Step], weight: u64) -> Result<(), SimulateError> {
        self.log.note(|| Event::Entered { trips });
        self.repeat(trips, body, weight)?;
        self.log.note(|| Event::Left);
        Ok(())
    }

    fn repeat(&mut self, trips: u64, body: &[Step], weight: u64) -> Result<(), SimulateError> {
        for left in (0..trips).rev() {
            let (began, before) = (self.clock.now, self.clock.at(0));
            self.log.note(|| Event::Iterated);
            self.run(body, weight)?;
            if self.skip && left > 1 && self.clock.at(0) == before {
                // Every later iteration is like this one, so one more stands for them all.
                let period = self.clock.now - began;
                self.clock = self.clock.at(self.clock.now.saturating_add(period.saturating_mul(left - 1)));
                self.log.note(|| Event::Skipped { iterations: left - 1, cycles: period.saturating_mul(left - 1) });
                self.log.note(|| Event::Iterated);
                return self.run(body, weight.saturating_mul(left));
            }
        }
        Ok(())
    }

    fn report(&self, machine: &Machine) -> Report {
        let Self { program, times, totals, .. } = self;
        let seconds = |cycles: u64| machine.seconds(cycles);
        let on_core = |cycles: &dyn Fn(&KernelTime) -> u64| -> u64 {
            times.iter().map(|(kernel, time)| totals.kernel_runs[kernel] * cycles(time)).sum()
        };
        let matrix = on_core(&|time| time.busy(Unit::Matrix));
        let computing =
            on_core(&|time| time.cycles.min(time.busy(Unit::Matrix).saturating_add(time.busy(Unit::Vector))));
        let running = on_core(&|time| time.cycles) + totals.contended - totals.saved;
        let split = TimeSplit {
            matrix: seconds(matrix),
            vector: seconds(computing - matrix),
            memory_stalls: seconds(running - computing),
            exposed_communication: seconds(self.clock.now - running),
            bubble: 0.0,
        };

        let exchanges = || {
            let with_time =
                |&id: &ExchangeId| (id, totals.exchange_runs[id], &times[program.exchanges[id].launch.kernel]);
            totals.started.iter().map(with_time)
        };
        let busy = |unit: Unit| {
            let on_links: u64 = exchanges().map(|(_, runs, time)| runs * time.busy(unit)).sum();
            (unit, seconds(on_core(&|time| time.busy(unit)) + on_links))
        };
        let collectives = exchanges().filter_map(|(id, runs, time)| {
            let Exchange { collective, operand_bytes, ref launch } = program.exchanges[id];
            let (seconds, exposed_seconds) = (seconds(time.cycles) * runs as f64, seconds(totals.exposed[id]));
            let (collective, origin) = (collective?, launch.origin);
            Some(CollectiveTime { op: launch.op, collective, origin, operand_bytes, runs, seconds, exposed_seconds })
        });
        Report {
            step_seconds: seconds(self.clock.now),
            step_cycles: Some(self.clock.now),
            peak_memory_bytes: program.memory_bytes,
            memory_limit_bytes: machine.cluster.memory_bytes(),
            argument_bytes: program.argument_bytes,
            split,
            busy: Unit::ALL.into_iter().map(busy).filter(|&(_, seconds)| seconds > 0.0).collect(),
            collectives: collectives.collect(),
            uncosted: program.uncosted.clone(),
            regions: Vec::new(),
            history: History::default(),
        }
    }
}

impl Clock {
    /// Gives the times at which it begins and is complete.
    fn start(&mut self, exchange: ExchangeId, time: &KernelTime, share: f64) -> (u64, u64) {
        let delays = time.links().map(|(link, taken, _)| self.free[link.index()].saturating_sub(taken));
        let start = delays.fold(self.now, u64::max);
        time.links().for_each(|(link, _, freed)| self.free[link.index()] = start.saturating_add(freed));
        let end = start.saturating_add(time.cycles);
        self.in_flight.push(Flight { exchange, start, end, share });
        (start, end)
    }

    /// The share of the memory's bandwidth that collectives take now.
    fn taken_share(&self) -> f64 {
        self.in_flight.iter().filter(|flight| flight.end > self.now).map(|flight| flight.share).sum()
    }

    /// The same state at another time. What is in the past has no effect, and counts as happening now.
    fn at(&self, now: u64) -> Self {
        let moved = |time: u64| time.saturating_sub(self.now).saturating_add(now);
        let in_flight =
            self.in_flight.iter().map(|&it| Flight { start: moved(it.start), end: moved(it.end), ..it }).collect();
        Self { now, free: self.free.map(moved), in_flight, lead: self.lead }
    }
}
