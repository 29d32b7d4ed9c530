//! Options by name, for callers that have no command line: sweeps and Python.

use clap::{ArgAction, Args, Command};

use crate::SyntaxError;

/// Sets options of `target` by their names on the command line, and leaves the others alone. An underscore stands for a
/// hyphen, a flag takes `true` or `false`, and an empty value is the option by itself.
///
/// ```
/// let mut options = shardwright::Options::default();
/// shardwright::set_options(&mut options, [("cluster", "h100:8"), ("no_rewrite", "true")])?;
/// assert!(options.no_rewrite);
/// # Ok::<(), shardwright::SyntaxError>(())
/// ```
pub fn set_options<'a, T: Args>(
    target: &mut T,
    settings: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<(), SyntaxError> {
    // A flag's default would undo what is set already.
    let command = T::augment_args_for_update(Command::new("")).mut_args(|arg| match arg.get_action() {
        ArgAction::SetTrue => arg.action(ArgAction::Set).num_args(0..=1).default_missing_value("true"),
        _ => arg,
    });
    let words = settings.into_iter().map(|(name, value)| {
        format!("--{}{}{value}", name.trim().replace('_', "-"), if value.is_empty() { "" } else { "=" })
    });
    let matches = command.no_binary_name(true).disable_help_flag(true).try_get_matches_from(words);
    matches.and_then(|matches| target.update_from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.starts_with("Usage:"));
        SyntaxError(lines.map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; "))
    })
}
