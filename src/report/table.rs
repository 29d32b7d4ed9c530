//! A table that the page can sort and filter.

use askama::Template;

use crate::units::{bytes, seconds};

/// The rows that show until the reader asks for more. The browser does not lay out the others.
const ROWS_SHOWN: usize = 10;

#[derive(Template)]
#[template(path = "table.html", config = "src/report/askama.toml")]
pub(super) struct Table {
    id: &'static str,
    title: &'static str,
    /// Each column's heading, and whether it holds numbers.
    columns: Vec<(&'static str, bool)>,
    rows: Vec<Vec<Cell>>,
}

#[derive(Default)]
pub(super) struct Cell {
    text: String,
    /// A second line, in small type.
    note: String,
    /// What a number is sorted by.
    value: Option<f64>,
    /// The length of a bar behind the text.
    percent: Option<f64>,
    /// Whether it is a source line, which a click finds in the timeline.
    is_place: bool,
}

impl Table {
    pub fn new<const N: usize>(
        id: &'static str,
        title: &'static str,
        headings: [&'static str; N],
        rows: impl IntoIterator<Item = [Cell; N]>,
    ) -> Self {
        let rows: Vec<Vec<Cell>> = rows.into_iter().map(Vec::from).collect();
        let column = |(at, heading): (usize, _)| (heading, rows.iter().any(|row| row[at].value.is_some()));
        Self { id, title, columns: headings.into_iter().enumerate().map(column).collect(), rows }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn place(place: &str) -> Self {
        Self { is_place: !place.is_empty(), ..Self::text(place) }
    }

    pub fn number(value: f64, text: String) -> Self {
        Self { value: Some(value), ..Self::text(text) }
    }

    pub fn count(count: u64) -> Self {
        Self::number(count as f64, count.to_string())
    }

    pub fn seconds(time: f64) -> Self {
        Self::number(time, seconds(time))
    }

    pub fn bytes(size: u64) -> Self {
        Self::number(size as f64, bytes(size as f64))
    }

    pub fn with_note(self, note: impl Into<String>) -> Self {
        Self { note: note.into(), ..self }
    }

    /// With a bar for the number's share of `whole`.
    pub fn out_of(self, whole: f64) -> Self {
        let percent = self.value.map(|value| 100.0 * value / whole).filter(|&percent| percent >= 0.5);
        Self { percent: percent.map(|percent| percent.min(100.0)), ..self }
    }
}
