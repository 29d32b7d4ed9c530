//! Interned values, lists and names: one word each, copied freely and compared by address.
//!
//! Addresses differ from run to run, so nothing may iterate over a hash map whose keys are interned. Ordering
//! compares contents, and is the same everywhere.

use std::any::Any;
use std::borrow::Borrow;
use std::cell::Cell;
use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::{fmt, ptr};

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

const RECENT_SLOTS: usize = 4096;

thread_local! {
    /// What this thread interned last, by hash. The pool itself has one lock for each type, for which threads would queue.
    /// It is boxed so that starting a thread does not have to clear it.
    static RECENT: Box<[Cell<Option<&'static dyn Any>>]> = vec![Cell::new(None); RECENT_SLOTS].into();
}

/// What can be interned.
pub trait Internable: Eq + Hash + Send + Sync + 'static {}
impl<T: Eq + Hash + Send + Sync + 'static> Internable for T {}

/// The one copy of a value, which lives as long as the process.
pub struct Intern<T: 'static>(&'static T);

impl<T: Internable> Intern<T> {
    /// Interns `value`.
    pub fn new(value: T) -> Self {
        Self::recent(&value).unwrap_or_else(|slot| Self::remember(slot, internment::Intern::new(value)))
    }

    /// The value, for longer than this handle lives.
    #[expect(clippy::should_implement_trait, reason = "the trait ties the result to the handle")]
    pub fn as_ref(self) -> &'static T {
        self.0
    }

    /// The copy of `key` if this thread has seen it lately, or else the slot for it.
    fn recent<Key: Eq + Hash + ?Sized>(key: &Key) -> Result<Self, usize>
    where
        T: Borrow<Key>,
    {
        let slot = FxBuildHasher.hash_one(key) as usize % RECENT_SLOTS;
        let known = RECENT.with(|recent| recent[slot].get()).and_then(<dyn Any>::downcast_ref::<T>);
        known.filter(|&known| known.borrow() == key).map(Self).ok_or(slot)
    }

    fn remember(slot: usize, pooled: internment::Intern<T>) -> Self {
        let value = pooled.as_ref();
        RECENT.with(|recent| recent[slot].set(Some(value)));
        Self(value)
    }
}

impl<T> Clone for Intern<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Intern<T> {}

impl<T> Deref for Intern<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> PartialEq for Intern<T> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Intern<T> {}

impl<T> Hash for Intern<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self.0, state);
    }
}

impl<T: PartialOrd> PartialOrd for Intern<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        if self == other { Some(Ordering::Equal) } else { self.0.partial_cmp(other.0) }
    }
}

impl<T: Ord> Ord for Intern<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        if self == other { Ordering::Equal } else { self.0.cmp(other.0) }
    }
}

impl<T: fmt::Debug> fmt::Debug for Intern<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: fmt::Display> fmt::Display for Intern<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Internable> From<T> for Intern<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: Serialize> Serialize for Intern<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, T: Internable + Deserialize<'de>> Deserialize<'de> for Intern<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}

/// An interned list.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct List<T: Internable>(Option<Intern<SmallVec<[T; 6]>>>);

/// Dimension numbers or sizes.
pub type Dims = List<usize>;

impl<T: Internable> List<T> {
    /// The list of nothing.
    pub const EMPTY: Self = Self(None);

    /// The items, which live as long as the process.
    pub fn as_slice(self) -> &'static [T] {
        self.0.map_or(&[], |items| items.as_ref().as_slice())
    }
}

impl<T: Internable> Clone for List<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Internable> Copy for List<T> {}

impl<T: Internable> Default for List<T> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<T: Internable> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.as_slice()
    }
}

impl<T: Internable> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items: SmallVec<[T; 6]> = items.into_iter().collect();
        Self((!items.is_empty()).then(|| Intern::new(items)))
    }
}

impl<T: Internable + Clone> From<&[T]> for List<T> {
    fn from(items: &[T]) -> Self {
        items.iter().cloned().collect()
    }
}

impl<T: Internable, const N: usize> From<[T; N]> for List<T> {
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}

impl<T: Internable + fmt::Debug> fmt::Debug for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}

/// An interned string.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Intern<String>);

impl Name {
    /// Interns `text`.
    pub fn new(text: &str) -> Self {
        Self(Intern::recent(text).unwrap_or_else(|slot| Intern::remember(slot, internment::Intern::from_ref(text))))
    }

    /// The text, which lives as long as the process.
    pub fn as_str(self) -> &'static str {
        self.0.as_ref()
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_one_on_every_thread_and_after_leaving_the_recent_ones() {
        let all =
            || Vec::from_iter((0..3 * RECENT_SLOTS).map(|number| (Intern::new(number), Intern::new(number as u64))));
        let first = all();
        assert!(first.iter().enumerate().all(|(number, (narrow, wide))| (**narrow, **wide) == (number, number as u64)));
        assert!(first == all() && first == std::thread::spawn(all).join().unwrap());
    }
}
