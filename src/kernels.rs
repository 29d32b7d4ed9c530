//! `--kernels`: factor rules and costs of custom calls, as TOML. `docs/kernels.md` describes the format.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwright_graph::{DescribeError, Description, Formula, RulePattern};
use toml::{Spanned, Value};

use crate::{Call, CallModel, SyntaxError};

/// A file of descriptions of custom calls. A saved plan keeps its text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Kernels {
    text: Arc<str>,
    entries: Arc<[Entry]>,
    pub(crate) file: Option<PathBuf>,
}

#[derive(Debug)]
struct Entry {
    line: usize,
    target: String,
    name: Option<String>,
    description: Description,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    kernel: Vec<Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    target: Spanned<String>,
    name: Option<String>,
    rule: Option<Spanned<String>>,
    flops: Option<Spanned<Value>>,
    vector_ops: Option<Spanned<Value>>,
    transcendentals: Option<Spanned<Value>>,
    bytes: Option<Spanned<Value>>,
    seconds: Option<Spanned<Value>>,
}

impl Kernels {
    /// Reads a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, SyntaxError> {
        let text = std::fs::read_to_string(&path).map_err(|error| SyntaxError(format!("cannot read it: {error}")))?;
        Ok(Self { file: Some(path.as_ref().into()), ..text.try_into()? })
    }

    /// The entry for the call's kernel, or else that for all calls of its target.
    fn find(&self, call: &Call) -> Option<&Entry> {
        let named = |name| self.entries.iter().find(|it| it.target == call.target && it.name.as_deref() == name);
        named(call.attribute("kernel_name")).or_else(|| named(None))
    }
}

impl CallModel for Kernels {
    fn describe(&self, call: &Call) -> Result<Option<Description>, DescribeError> {
        Ok(self.find(call).map(|entry| entry.description.clone()))
    }

    fn source(&self, call: &Call) -> String {
        format!("the entry at line {} of --kernels", self.find(call).map_or(0, |entry| entry.line))
    }
}

impl TryFrom<String> for Kernels {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        let file: File = toml::from_str(&text)
            .map_err(|error| SyntaxError::at(&text, error.span().unwrap_or(0..0).start, error.message()))?;
        let mut entries: Vec<Entry> = Vec::new();
        for table in file.kernel {
            let (span, entry) = (table.target.span(), table.entry(&text)?);
            if let Some(first) = entries.iter().find(|it| (&it.target, &it.name) == (&entry.target, &entry.name)) {
                return Err(SyntaxError::at(
                    &text,
                    span.start,
                    format!("line {} has this target and name already", first.line),
                ));
            }
            entries.push(entry);
        }
        Ok(Self { text: text.into(), entries: entries.into(), file: None })
    }
}

/// Where the text came from does not count.
impl PartialEq for Kernels {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl From<Kernels> for String {
    fn from(kernels: Kernels) -> Self {
        kernels.text.as_ref().into()
    }
}

impl Table {
    fn entry(self, text: &str) -> Result<Entry, SyntaxError> {
        let rule =
            self.rule.map(|rule| rule.get_ref().parse().map_err(|why| SyntaxError::at(text, rule.span().start, why)));
        let rule: Option<RulePattern> = rule.transpose()?;
        let read = |value: Option<Spanned<Value>>| {
            value
                .map(|it| {
                    formula(it.get_ref(), rule.as_ref()).map_err(|why| SyntaxError::at(text, it.span().start, why))
                })
                .transpose()
        };
        let description = Description {
            flops: read(self.flops)?,
            vector_ops: read(self.vector_ops)?,
            transcendentals: read(self.transcendentals)?,
            bytes: read(self.bytes)?,
            seconds: read(self.seconds)?,
            rule,
        };
        let span = self.target.span();
        if description == Description::default() {
            return Err(SyntaxError::at(text, span.start, "this kernel needs a `rule`, `flops`, `bytes` or `seconds`"));
        }
        let target = self.target.get_ref().trim().trim_start_matches('@').into();
        Ok(Entry { line: line_of(text, span), target, name: self.name, description })
    }
}

/// A number or a formula. Without a `rule`, its factors are those of each call's own.
fn formula(value: &Value, rule: Option<&RulePattern>) -> Result<Formula, DescribeError> {
    let formula: Formula = value.as_str().map_or_else(|| value.to_string().parse(), str::parse)?;
    rule.map_or(Ok(()), |rule| formula.factors().try_for_each(|name| rule.factor(name).map(drop)))?;
    Ok(formula)
}

fn line_of(text: &str, span: Range<usize>) -> usize {
    text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1
}
