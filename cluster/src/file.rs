//! Clusters as TOML.
//!
//! ```toml
//! format = 1
//! shape = [4, 4, 8]    # The chips of one slice; one number takes the default shape.
//! slices = 2           # Optional.
//! preset = "tpu-v5p"   # Or a [chip] table, as `Cluster::to_toml` prints it.
//! slow = ["chip:5=0.5"]                                       # Optional.
//! fat_tree = { slices_per_leaf = 4, oversubscription = 2 }    # Optional.
//! ```
//!
//! For unlike devices, each `[[group]]` has a shape, slices and a chip, and a `[link]` table joins the groups.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::presets::preset_text;
use crate::units::some_count;
use crate::{Chip, Cluster, ClusterError, FatTree, Link, Slow};

const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Header {
    format: Spanned<u32>,
    group: Option<IgnoredAny>,
}

/// Like chips: a whole file, or one `[[group]]` of it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    #[serde(rename = "format")]
    _format: Option<u32>,
    shape: Spanned<Vec<usize>>,
    #[serde(default, deserialize_with = "some_count")]
    slices: Option<usize>,
    preset: Option<Spanned<String>>,
    #[serde(default, skip_serializing)]
    slow: Vec<Spanned<Slow>>,
    #[serde(skip_serializing)]
    fat_tree: Option<Spanned<FatTree>>,
    chip: Option<Chip>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct MixedFile {
    format: u32,
    link: Link,
    group: Vec<Group>,
}

impl Cluster {
    /// Reads a cluster file.
    pub fn from_toml(text: &str) -> Result<Self, ClusterError> {
        // The version comes first, so that a newer file is not blamed for its new keys.
        let Header { format, group } = deserialize(text)?;
        if *format.get_ref() != FORMAT {
            return Err(error_at(text, format.span().start, format!("this version reads format {FORMAT} only")));
        }
        if group.is_none() {
            return deserialize::<Group>(text)?.cluster(text);
        }
        let MixedFile { link, group, .. } = deserialize(text)?;
        let slow = group.iter().flat_map(|group| &group.slow).map(Spanned::span);
        if let Some(span) = slow.chain(group.iter().flat_map(|group| &group.fat_tree).map(Spanned::span)).next() {
            return Err(error_at(text, span.start, "`slow` and `fat_tree` are for a cluster without groups"));
        }
        Self::mixed(group.into_iter().map(|group| group.cluster(text)).collect::<Result<_, _>>()?, link)
    }

    /// The same with one key of its file changed, as in `chip.memory.bytes_per_second=4e12`.
    pub fn with_setting(&self, setting: &str) -> Result<Self, ClusterError> {
        let refusal = |why: String| ClusterError::BadSetting { setting: setting.into(), why };
        let (path, text) = setting.split_once('=').ok_or_else(|| refusal("expected KEY=VALUE".into()))?;
        let mut file = toml::Value::Table(deserialize(&self.to_toml())?);
        let slot = path.trim().split('.').try_fold(&mut file, |parent, key| match parent {
            toml::Value::Table(table) => Some(table.entry(key).or_insert(toml::Table::new().into())),
            toml::Value::Array(array) => array.get_mut(key.parse::<usize>().ok()?),
            _ => None,
        });
        // A size or a name needs no quotes.
        let value = text.trim().parse().unwrap_or_else(|_| text.trim().into());
        *slot.ok_or_else(|| refusal("the cluster's file has no such key".into()))? = value;
        let text = toml::to_string(&file).map_err(|error| refusal(error.to_string()))?;
        Self::from_toml(&text).map_err(|error| match error {
            ClusterError::File { message, .. } => refusal(message),
            other => other,
        })
    }

    /// The file that [`from_toml`](Self::from_toml) reads back. An unchanged preset keeps its sources as comments.
    pub fn to_toml(&self) -> String {
        #[derive(Serialize)]
        struct Tables<'a> {
            chip: &'a Chip,
        }
        #[derive(Serialize)]
        struct Site<'a> {
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            slow: &'a [Slow],
            fat_tree: Option<FatTree>,
        }
        if let Some(mix) = &self.mix {
            let file = MixedFile { format: FORMAT, link: mix.link, group: mix.groups.iter().map(Group::of).collect() };
            return toml::to_string(&file).expect("a cluster holds only numbers, names and tables");
        }
        let chip = self.chip();
        let tables = match preset_text(&chip.name) {
            Some(text) if Chip::preset(&chip.name).as_ref() == Ok(chip) => text.into(),
            _ => toml::to_string(&Tables { chip }).expect("a chip holds only numbers, names and tables"),
        };
        let site = Site { slow: self.slow(), fat_tree: self.site.fat_tree };
        let site = toml::to_string(&site).expect("a site holds only numbers, names and tables");
        format!("format = {FORMAT}\nshape = {:?}\nslices = {}\n{site}\n{tables}", self.shape(), self.slices())
    }
}

impl Group {
    fn of(cluster: &Cluster) -> Self {
        let shape = Spanned::new(0..0, cluster.shape().to_vec());
        let (slices, chip) = (Some(cluster.slices()), Some(cluster.chip().clone()));
        Self { _format: None, shape, slices, preset: None, slow: Vec::new(), fat_tree: None, chip }
    }

    fn cluster(self, text: &str) -> Result<Cluster, ClusterError> {
        let chip = match (self.preset, self.chip) {
            (None, Some(chip)) => chip,
            (Some(name), None) => {
                Chip::preset(name.get_ref()).map_err(|error| error_at(text, name.span().start, error))?
            }
            (name, _) => {
                let offset = name.map_or(self.shape.span().start, |name| name.span().start);
                return Err(error_at(text, offset, "give either `preset` or a `[chip]` table"));
            }
        };
        let mut cluster = Cluster::from_slices(chip, self.shape.get_ref(), self.slices.unwrap_or(1))
            .map_err(|error| error_at(text, self.shape.span().start, error))?;
        cluster.site.fat_tree = self.fat_tree.map(Spanned::into_inner);
        self.slow.iter().try_fold(cluster, |cluster, slow| {
            cluster.with_slow([*slow.get_ref()]).map_err(|error| error_at(text, slow.span().start, error))
        })
    }
}

pub(crate) fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, ClusterError> {
    toml::from_str(text).map_err(|error| error_at(text, error.span().map_or(0, |span| span.start), error.message()))
}

fn error_at(text: &str, offset: usize, message: impl ToString) -> ClusterError {
    let before = &text[..text.floor_char_boundary(offset)];
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    ClusterError::File { line: before.matches('\n').count() + 1, column, message: message.to_string() }
}
