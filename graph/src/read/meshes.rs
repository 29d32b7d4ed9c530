//! The program's meshes, and how each lies on the one that the module keeps.

use memchr::memmem;

use super::attributes::{Dictionary, sizes};
use super::cursor::{Cursor, is_word};
use super::error::{Parsed, ReadError, check_count, check_limit, invalid, unsupported};
use super::{MAX_DEVICES, gspmd};
use crate::{Axis, List, Mesh, Name, Shape};

/// Every mesh that the text defines.
#[derive(Default)]
pub(super) struct Meshes {
    /// The first with the most devices.
    pub main: Mesh,
    /// The position of each device id in the main mesh, or nothing if they are equal.
    positions: Vec<usize>,
    defined: Vec<Mesh>,
    /// How many replicas there are of the main mesh.
    pub replicas: usize,
    /// Whether they come from `xla.sdy.meshes`. An `mhlo.sharding` then only approximates one of Shardy's.
    pub are_embedded: bool,
}

impl Meshes {
    /// Reads every `sdy.mesh` op. If none has several devices, the pins, `mhlo.num_partitions` and GSPMD's shardings
    /// make one.
    pub fn find(text: &str) -> Parsed<Self> {
        let mut meshes = Self { replicas: 1, ..Self::default() };
        let mut embedded = None;
        for at in occurrences(text, "sdy.mesh") {
            if text[..at].ends_with("xla.") && text[at..].starts_with("sdy.meshes = \"") {
                embedded = Some(at + "sdy.meshes = ".len());
            }
            let is_generic = text[..at].ends_with('"') && text[at..].starts_with("sdy.mesh\"(");
            // An op never follows a word, but text in a string follows the `\0A` of its line break.
            let follows_word = text[..at].trim_end_matches([' ', '\t']).bytes().next_back().is_some_and(is_word);
            if follows_word || !is_generic && !Cursor::new(text).moved_to(at + "sdy.mesh".len()).eat(b'@') {
                continue;
            }
            let mesh = definition(&mut Cursor::new(text).moved_to(at - usize::from(is_generic)))?;
            if meshes.defined.iter().any(|other| other.name == mesh.name) {
                return Err(ReadError::Redefined(format!("@{}", mesh.name)).at(at));
            }
            meshes.defined.push(mesh);
            meshes.offer(mesh);
        }
        embedded.into_iter().try_for_each(|at| meshes.add_embedded(Cursor::new(text).moved_to(at)))?;
        if meshes.main.devices() == 1 {
            let highest = meshes.defined.iter().filter_map(|&mesh| only_device(mesh)).max().unwrap_or(0);
            let (at, count) = stated_count(text, "mhlo.num_partitions")?.unwrap_or((0, highest.saturating_add(1)));
            let devices = checked(at, Mesh::new([("devices", count)]))?.devices();
            meshes.offer(gspmd::derive_mesh(text, devices)?);
        }
        Ok(meshes)
    }

    /// `@name`, or a mesh that is written in place.
    pub fn reference(&mut self, c: &mut Cursor) -> Parsed<Mesh> {
        let at = c.start();
        if c.byte() != b'@' {
            let mesh = body(c, "mesh".into())?;
            // Nothing has axes yet while the main mesh is one device, so it can still be replaced.
            if self.main.devices() == 1 && self.replicas == 1 {
                self.offer(mesh);
            }
            return Ok(mesh);
        }
        let name = c.symbol()?;
        let found = self.defined.iter().find(|mesh| *mesh.name == *name).copied();
        found.ok_or_else(|| ReadError::unknown("mesh", &name, self.defined.iter().map(|mesh| &*mesh.name)).at(at))
    }

    /// The position of a device in the main mesh.
    pub fn position(&self, at: usize, id: usize) -> Parsed<usize> {
        let devices = self.main.devices();
        if id >= devices {
            return Err(invalid(at, format!("there is no device {id} in a program for {devices}")));
        }
        Ok(self.positions.get(id).copied().unwrap_or(id))
    }

    /// The main position of each position of `mesh`, or nothing if they are equal.
    pub fn order(&self, at: usize, mesh: Mesh) -> Parsed<List<usize>> {
        let (devices, main) = (mesh.devices(), self.main);
        if devices != 1 && devices != main.devices() {
            let most = main.devices();
            let remedy =
                if most == 1 && self.replicas > 1 { "; with replicas, give it a name in an `sdy.mesh`" } else { "" };
            let why = format!("this mesh has {devices} devices, but the program's largest has {most}{remedy}");
            return Err(invalid(at, why));
        }
        if devices == 1 || mesh.device_ids == main.device_ids {
            return Ok(List::EMPTY);
        }
        (0..devices).map(|position| self.position(at, mesh.device_id(position))).collect()
    }

    /// The meshes in the string of an `xla.sdy.meshes`. Some may also have an op.
    fn add_embedded(&mut self, mut c: Cursor) -> Parsed<()> {
        let (at, text) = (c.start(), c.string()?);
        let named = |c: &mut Cursor| {
            let name = Name::new(&c.symbol()?);
            c.expect(b'=').and_then(|()| body(c, name))
        };
        self.are_embedded = true;
        for mesh in Cursor::new(&text).list(b"{}", named).map_err(|failure| failure.cause.at(at))? {
            if self.defined.iter().any(|other| other.name == mesh.name && *other != mesh) {
                return Err(ReadError::Redefined(format!("@{}", mesh.name)).at(at));
            }
            self.defined.push(mesh);
            self.offer(mesh);
        }
        Ok(())
    }

    fn offer(&mut self, mesh: Mesh) {
        let is_first = self.main.axes.is_empty() && !mesh.axes.is_empty();
        if is_first || mesh.devices() > self.main.devices() {
            self.main = mesh;
            self.positions = vec![0; mesh.device_ids.len()];
            mesh.device_ids.iter().enumerate().for_each(|(position, &id)| self.positions[id] = position);
        }
    }
}

/// An `sdy.mesh` op, from its name on.
pub(super) fn definition(c: &mut Cursor) -> Parsed<Mesh> {
    let mut attributes = Dictionary::new(c.start());
    if c.eat_word("sdy.mesh") {
        let name = Name::new(&c.symbol()?);
        c.expect(b'=')?;
        let mesh = body(c, name)?;
        if c.peek() == b'{' && !c.bytes().starts_with(b"{-#") {
            c.skip_group()?;
        }
        return Ok(mesh);
    }
    c.expect_text("\"sdy.mesh\"()")?;
    if c.eat(b'<') {
        attributes.add_all(c)?;
        c.expect(b'>')?;
    }
    if c.peek() == b'{' {
        attributes.add_all(c)?;
    }
    [":", "()", "->", "()"].into_iter().try_for_each(|text| c.expect_text(text))?;
    let name = Name::new(&attributes.required("sym_name", Cursor::symbol)?);
    attributes.required("mesh", |c| body(c, name))
}

/// The one device of a maximal mesh.
pub(super) fn only_device(mesh: Mesh) -> Option<usize> {
    mesh.device_ids.first().copied().filter(|_| mesh.axes.is_empty())
}

/// The digit of the axis called `name`, or of the `(pre_size, size)` part of it.
pub(super) fn axis(at: usize, mesh: Mesh, name: &str, part: Option<(usize, usize)>) -> Parsed<Axis> {
    let known = mesh.axes.iter().map(|(name, _)| name.as_str());
    let whole = mesh.axis(name).ok_or_else(|| ReadError::unknown("mesh axis", name, known).at(at))?;
    let Some((pre_size, size)) = part else { return Ok(whole) };
    match pre_size.checked_mul(size) {
        Some(covered) if size > 1 && pre_size > 0 && whole.size.is_multiple_of(covered) => {
            Ok(Axis { stride: whole.end() / covered, size })
        }
        _ => Err(invalid(at, format!("({pre_size}){size} is not a sub-axis of `{name}`, of size {}", whole.size))),
    }
}

/// `(pre_size)size`.
pub(super) fn sub_axis(c: &mut Cursor) -> Parsed<(usize, usize)> {
    c.skip_prefix();
    c.expect(b'(')?;
    let pre_size = c.size()?;
    c.expect(b')')?;
    Ok((pre_size, c.size()?))
}

/// Shardy's `<["x"=2], device_ids=[1, 0]>`, or StableHLO's `<axes=[<name = "x", size = 2>], device_ids=...>`.
fn body(c: &mut Cursor, name: Name) -> Parsed<Mesh> {
    let at = c.start();
    c.skip_prefix();
    c.eat_word("mesh");
    c.expect(b'<')?;
    if c.eat_word("axes") {
        c.expect(b'=')?;
    }
    let axes = c.list(b"[]", |c| {
        if c.peek() != b'"' {
            let mut fields = Dictionary::of_struct(c)?;
            return Ok((Name::new(&fields.required("name", Cursor::string)?), fields.required("size", Cursor::size)?));
        }
        let name = Name::new(&c.string()?);
        c.expect(b'=')?;
        Ok((name, c.size()?))
    })?;
    let mut ids = Shape::new();
    if c.eat(b',') {
        c.expect_text("device_ids")?;
        c.expect(b'=')?;
        ids = sizes(c)?;
    }
    c.expect(b'>')?;
    checked(at, Mesh { name, axes: axes.into_iter().collect(), device_ids: ids.into_iter().collect() })
}

fn checked(at: usize, mut mesh: Mesh) -> Parsed<Mesh> {
    check_limit(at, "the number of axes in this mesh", mesh.axes.len(), 256)?;
    for (number, &(name, size)) in mesh.axes.iter().enumerate() {
        if size == 0 {
            return Err(invalid(at, format!("mesh axis `{name}` has no devices")));
        }
        if mesh.axes[..number].iter().any(|&(other, _)| other == name) {
            return Err(ReadError::Redefined(name.to_string()).at(at));
        }
    }
    let devices = mesh.axes.iter().fold(1usize, |devices, &(_, size)| devices.saturating_mul(size));
    check_limit(at, "the number of devices", devices, MAX_DEVICES)?;
    if !mesh.device_ids.is_empty() {
        check_count(at, "device ids", mesh.device_ids.len(), devices)?;
    }
    if !mesh.axes.is_empty() {
        let mut sorted = mesh.device_ids.to_vec();
        sorted.sort_unstable();
        if !sorted.iter().copied().eq(0..sorted.len()) {
            return Err(unsupported(at, format!("a mesh whose device ids are not 0 to {} in some order", devices - 1)));
        }
        if mesh.device_ids.is_sorted() {
            mesh.device_ids = List::EMPTY;
        }
    }
    Ok(mesh)
}

/// Where the text first gives a number to the attribute `key`, and that number.
pub(super) fn stated_count(text: &str, key: &str) -> Parsed<Option<(usize, usize)>> {
    let value = |at: usize| {
        let mut c = Cursor::new(text).moved_to(at + key.len());
        c.eat(b'=').then(|| c.size().map(|count| (at, count)))
    };
    occurrences(text, key).find_map(value).transpose()
}

/// Where `word` appears, other than shortly after the start of a comment.
pub(super) fn occurrences<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = usize> + 'a {
    memmem::find_iter(text.as_bytes(), word).filter(|&at| {
        let before = &text.as_bytes()[at.saturating_sub(4096)..at];
        let line = &before[memchr::memrchr(b'\n', before).unwrap_or(0)..];
        memmem::find(line, b"//").is_none()
    })
}
