//! The built-in chips. A preset is parsed only when it is asked for.

use serde::Deserialize;

use crate::{
    Chip, ChipKind, ClusterError, Dataflow, Interconnect, Link, MatrixRates, MatrixUnits, Memory, Scratchpad, Topology,
    VectorUnits,
};

macro_rules! presets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../presets/", $name, ".toml")))),*] };
}

const PRESETS: [(&str, &str); 11] =
    presets!["tpu-v3", "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x", "a100-80g", "h100", "h200", "b200", "cpu"];

const IDEAL: &str = "ideal";

impl Chip {
    /// The names of the built-in chips.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PRESETS.into_iter().map(|(name, _)| name).chain([IDEAL])
    }

    /// The built-in chip called `name`.
    pub fn preset(name: &str) -> Result<Self, ClusterError> {
        #[derive(Deserialize)]
        struct Preset {
            chip: Chip,
        }
        match preset_text(name) {
            Some(text) => crate::file::deserialize::<Preset>(text).map(|preset| preset.chip),
            None if name == IDEAL => Ok(Self::ideal()),
            None => Err(ClusterError::UnknownChip { name: name.into(), hint: hint(name) }),
        }
    }

    /// The chip on which a matrix FLOP takes 1e-15 s and a byte sent takes 1,000 times that. It has no latency and
    /// no memory limit, and a byte of memory traffic costs a millionth of a FLOP, which only breaks ties.
    pub fn ideal() -> Self {
        const CLOCK_HZ: f64 = 1e9;
        const SIZE: usize = 128;
        let rate = 1e15 / (2.0 * (SIZE * SIZE) as f64 * CLOCK_HZ);
        let rates = MatrixRates { bf16: rate, f8: rate, i8: rate, f32: rate, f32_highest: rate, f64: rate };
        let link = Link { bytes_per_second: 1e12, latency_seconds: 0.0 };
        let free = 1e21;
        Self {
            cost_model: None,
            name: IDEAL.into(),
            kind: ChipKind::Ideal,
            devices: 1,
            clock_hz: CLOCK_HZ,
            kernel_seconds: 0.0,
            matrix: MatrixUnits {
                count: 1,
                size: SIZE,
                sustained: 1.0,
                dataflow: Dataflow::default(),
                overlaps_loading: true,
                load_rows: 2,
                rates,
            },
            vector: VectorUnits {
                count: 1,
                sublanes: 8,
                lanes: SIZE,
                alus: 4,
                transcendental_cycles: 1,
                transpose_cycles: 1,
            },
            scratchpad: Scratchpad { bytes: 128 << 20, tile_bytes: None, bytes_per_second: free },
            cache: None,
            memory: Memory { bytes: None, bytes_per_second: free, sustained: 1.0, latency_seconds: 0.0 },
            host: Link { bytes_per_second: free, ..link },
            interconnect: Interconnect {
                reduces_on_core: false,
                topology: Topology::Switch,
                most_chips: None,
                wraparound: None,
                sustained: 1.0,
                collective_seconds: 0.0,
                switch_reduction: None,
                link,
                on_chip: None,
                network: link,
            },
        }
    }
}

/// The `[chip]` tables of a preset, with the sources of its figures.
pub(crate) fn preset_text(name: &str) -> Option<&'static str> {
    PRESETS.into_iter().find(|&(other, _)| other == name).map(|(_, text)| text)
}

fn hint(name: &str) -> String {
    let name = name.to_lowercase();
    let likeness = |known: &str| if name.len() > 1 && known.contains(&name) { 1.0 } else { strsim::jaro(known, &name) };
    match Chip::names().map(|known| (likeness(known), known)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, known)) if likeness > 0.75 => format!("did you mean `{known}`?"),
        _ => format!("the chips are {}", Chip::names().collect::<Vec<_>>().join(", ")),
    }
}
