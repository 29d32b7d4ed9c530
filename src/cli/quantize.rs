//! The `quantize` command.

use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::commands::Job;
use super::terminal::Terminal;
use crate::{Error, Inputs, QuantizeOptions};

#[derive(Args)]
pub struct Quantize {
    /// A folder of .npz or .safetensors files, each with one set of inputs as for `run`
    #[arg(long, value_name = "DIR")]
    calibration: PathBuf,
    /// Write the quantized program to this file
    #[arg(short, long, value_name = "OUT.mlir")]
    output: PathBuf,
    /// Make the weight arguments narrow, and write the converted weights and their scales
    #[arg(long, value_name = "OUT.safetensors")]
    narrow_weights: Option<PathBuf>,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    asked: QuantizeOptions,
}

impl Quantize {
    pub fn execute(self, terminal: Terminal) -> Result<(), Error> {
        let (program, files) = (self.job.load(terminal)?, crate::calibration_files(&self.calibration)?);
        let inputs = crate::quantize::input_files(&program, &files, &self.asked, &self.job.options);
        inputs.check(self.narrow_weights.iter().chain([&self.output]))?;
        let asked = QuantizeOptions { narrow_weights: self.narrow_weights.is_some(), ..self.asked };
        let style = ProgressStyle::with_template("{bar:30} {pos} of {len} samples, {eta} left");
        let bar = ProgressBar::new(files.len() as u64).with_style(style.expect("the template is valid"));
        let samples = bar.wrap_iter(files.into_iter().map(|file| Ok(Inputs::File(file))));
        let quantization = crate::quantize(&program, samples, &asked, &self.job.options);
        bar.finish_and_clear();
        let quantization = quantization?;
        self.narrow_weights.iter().try_for_each(|file| quantization.write_weights(file))?;
        quantization.write(&self.output)?;
        terminal.answer(&quantization)
    }
}
