//! Plays the steps of a program on many devices.
//!
//! Devices take each step together. Where a loop or a choice parts them, each subset runs on by itself, and they join
//! again after it.

use crate::{Control, ControlKind, ExchangeId, Launch, Step};

/// Devices that run one program. They are numbered from zero, and `running` is always a sorted list of such numbers.
pub trait Sequencer {
    /// Why a step fails.
    type Error;

    /// Runs a kernel to its end.
    fn run(&mut self, launch: &Launch, running: &[usize]) -> Result<(), Self::Error>;

    /// Starts a collective or a transfer.
    fn start(&mut self, exchange: ExchangeId, running: &[usize]) -> Result<(), Self::Error>;

    /// Waits until that is complete.
    fn finish(&mut self, exchange: ExchangeId) -> Result<(), Self::Error>;

    /// The scalar of `control` on one device.
    fn scalar(&mut self, control: &Control, device: usize) -> Result<i128, Self::Error>;

    /// Runs `steps`.
    fn play(&mut self, steps: &[Step], running: &[usize]) -> Result<(), Self::Error> {
        steps.iter().try_for_each(|step| match *step {
            Step::Run(ref launch) => self.run(launch, running),
            Step::Start(id) => self.start(id, running),
            Step::Await(id) => self.finish(id),
            Step::Repeat(trips, ref body) => (0..trips).try_for_each(|_| self.play(body, running)),
            Step::Control(ref control) => play_control(self, control, running),
        })
    }
}

type Running = smallvec::SmallVec<[usize; 16]>;

fn play_control<S: Sequencer + ?Sized>(devices: &mut S, control: &Control, running: &[usize]) -> Result<(), S::Error> {
    if let (ControlKind::While, [(_, test), (_, body)]) = (control.kind, control.blocks.as_slice()) {
        let mut looping = Running::from(running);
        loop {
            devices.play(test, &looping)?;
            looping = those_with(devices, control, &looping, |scalar| scalar != 0)?;
            if looping.is_empty() {
                return Ok(());
            }
            devices.play(body, &looping)?;
        }
    }
    let last = control.blocks.len().saturating_sub(1);
    let branch = |scalar: i128| usize::try_from(scalar).map_or(last, |index| index.min(last));
    let takers = (0..=last).map(|at| those_with(devices, control, running, |scalar| branch(scalar) == at));
    let takers: smallvec::SmallVec<[_; 2]> = takers.collect::<Result<_, _>>()?;
    let mut taken = control.blocks.iter().zip(&takers).filter(|(_, takers)| !takers.is_empty());
    taken.try_for_each(|((_, block), takers)| devices.play(block, takers))
}

/// The devices on which the scalar of `control` passes `test`.
fn those_with<S: Sequencer + ?Sized>(
    devices: &mut S,
    control: &Control,
    running: &[usize],
    test: impl Fn(i128) -> bool,
) -> Result<Running, S::Error> {
    let passes = |&device: &usize| devices.scalar(control, device).map(|it| test(it).then_some(device)).transpose();
    running.iter().filter_map(passes).collect()
}
