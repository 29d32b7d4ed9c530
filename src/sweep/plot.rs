//! A sweep as a picture.

use std::error::Error as StdError;
use std::ops::Range;
use std::path::Path;

use plotters::prelude::*;

use super::{Point, Sweep};
use crate::Error;
use crate::units::{bytes, large, seconds};

const SIZE: (u32, u32) = (860, 520);
const FITS: RGBColor = RGBColor(31, 104, 196);
const MISFITS: RGBColor = RGBColor(200, 70, 50);
/// Beyond this many points, only those of the frontier are numbered.
const NUMBERED: usize = 60;

/// One axis of the plot.
struct Scale {
    title: &'static str,
    value: fn(&Point) -> Option<f64>,
    label: fn(f64) -> String,
}

impl Sweep {
    /// An SVG of time against memory, or of latency against throughput, with the points numbered as in the table.
    pub fn plot(&self) -> String {
        let scale = |title, value, label| Scale { title, value, label };
        let (x, y) = match self.is_of_services() {
            true => (
                scale(
                    "tokens a second for each chip",
                    |it| Some(it.service.as_ref()?.tokens_per_second_per_chip),
                    large,
                ),
                scale("time for each token", |it| Some(it.service.as_ref()?.token_seconds), seconds),
            ),
            false => (
                scale("peak memory of a device", |it| Some(it.outcome.as_ref()?.peak_memory_bytes as f64), bytes),
                scale("step time", |it| Some(it.outcome.as_ref()?.step_seconds), seconds),
            ),
        };
        let mut svg = String::new();
        self.draw(&mut svg, x, y).expect("drawing into a string cannot fail");
        svg
    }

    /// Writes the [`plot`](Self::plot).
    pub fn write_plot(&self, path: &Path) -> Result<(), Error> {
        self.inputs.write(path, |out| out.write_all(self.plot().as_bytes()))
    }

    fn draw(&self, svg: &mut String, x: Scale, y: Scale) -> Result<(), Box<dyn StdError>> {
        let place = |(at, point): (usize, &Point)| {
            let holds = point.costs().is_some() && point.service.as_ref().is_none_or(|it| it.within_limits);
            Some((((x.value)(point)?, (y.value)(point)?), at + 1, holds, point.on_frontier))
        };
        let points: Vec<_> = self.points.iter().enumerate().filter_map(place).collect();
        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(85)
            .build_cartesian_2d(span(points.iter().map(|it| it.0.0)), span(points.iter().map(|it| it.0.1)))?;
        let (x_label, y_label) = (|&value: &f64| (x.label)(value), |&value: &f64| (y.label)(value));
        let mut grid = chart.configure_mesh();
        grid.x_desc(x.title).y_desc(y.title).x_label_formatter(&x_label).y_label_formatter(&y_label);
        grid.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).label_style(("sans-serif", 15)).draw()?;
        let mut frontier: Vec<_> = points.iter().filter(|it| it.3).map(|it| it.0).collect();
        frontier.sort_by(|a, b| a.0.total_cmp(&b.0));
        chart.draw_series(LineSeries::new(frontier, FITS.mix(0.5)))?;
        for (fits, colour, legend) in [(true, FITS, "fits"), (false, MISFITS, "does not fit, or is over a limit")] {
            let dots = points.iter().filter(|it| it.2 == fits).map(|&(at, number, _, on_frontier)| {
                let label = if on_frontier || points.len() <= NUMBERED { number.to_string() } else { String::new() };
                EmptyElement::at(at)
                    + Circle::new((0, 0), 4, colour.filled())
                    + Text::new(label, (6, -14), ("sans-serif", 14))
            });
            chart.draw_series(dots)?.label(legend).legend(move |at| Circle::new(at, 4, colour.filled()));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .draw()?;
        Ok(area.present()?)
    }
}

/// From zero to a little past the greatest of `values`.
fn span(values: impl Iterator<Item = f64>) -> Range<f64> {
    let greatest = values.filter(|value| value.is_finite()).fold(0.0, f64::max);
    0.0..if greatest > 0.0 { 1.08 * greatest } else { 1.0 }
}
