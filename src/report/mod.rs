//! A plan as one HTML page that needs no other file and no network.
//!
//! A program's names reach the page in two ways only: through the templates, which escape them, and in the packed data
//! of the drawings, from which the scripts make text nodes and never markup.

mod arguments;
mod overview;
mod table;
mod tables;
mod timeline;

use std::io::{self, BufWriter};
use std::path::Path;

use askama::Template;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use shardwright_graph::Name;

use crate::target::real_axes;
use crate::{Error, Plan, Summary};
use arguments::Argument;
use overview::Overview;
use tables::Tables;
use timeline::Timeline;

const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/common.js"),
    include_str!("page/timeline.js"),
    include_str!("page/memory.js"),
    include_str!("page/mesh.js"),
    include_str!("page/tables.js"),
);

#[derive(Template)]
#[template(path = "page.html", config = "src/report/askama.toml")]
struct Page<'a> {
    summary: &'a Summary,
    overview: Overview,
    tables: Tables,
    /// The [`Drawings`], packed.
    data: String,
}

/// What the scripts draw.
#[derive(Serialize)]
struct Drawings<'a> {
    timeline: Timeline,
    axes: Vec<(Name, usize)>,
    /// The id of the device at each position, or nothing if ids are positions.
    device_ids: &'a [usize],
    arguments: &'a [Argument],
}

impl Plan {
    /// The report as one HTML document, with its styles, scripts and data inside.
    pub fn report_html(&self) -> String {
        let arguments = Argument::all(&self.module);
        let drawings = Drawings {
            timeline: Timeline::of(self),
            axes: real_axes(&self.module.mesh).collect(),
            device_ids: self.module.mesh.device_ids.as_slice(),
            arguments: &arguments,
        };
        let page = Page {
            summary: &self.summary,
            overview: Overview::of(&self.summary),
            tables: Tables::of(&self.summary, &arguments),
            data: drawings.pack().expect("writing to memory does not fail"),
        };
        page.to_string()
    }

    /// Writes [`report_html`](Self::report_html) to a file, whole or not at all.
    pub fn write_report(&self, path: &Path) -> Result<(), Error> {
        self.inputs.write(path, |out| out.write_all(self.report_html().as_bytes()))
    }
}

impl Drawings<'_> {
    /// Gzipped JSON in base 64. Layers repeat, so it shrinks well, and no character of it means anything to HTML.
    fn pack(&self) -> io::Result<String> {
        let mut json = BufWriter::new(GzEncoder::new(Vec::new(), Compression::default()));
        serde_json::to_writer(&mut json, self)?;
        Ok(BASE64_STANDARD.encode(json.into_inner()?.finish()?))
    }
}
