//! Quantities for people, to three significant digits.

use crate::SyntaxError;

/// A size in binary units, as memory is sold: `1.50 GiB`.
pub(crate) fn bytes(bytes: f64) -> String {
    if bytes < 1024.0 {
        format!("{bytes:.0} B")
    } else {
        scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
    }
}

/// A duration: `12.5 ms`.
pub(crate) fn seconds(seconds: f64) -> String {
    if seconds == 0.0 { "0 s".into() } else { scaled(seconds * 1e9, 1e3, &["ns", "us", "ms", "s"]) }
}

/// A count of floating-point operations: `799 TFLOP`.
pub(crate) fn flops(flops: f64) -> String {
    if flops < 1e3 {
        format!("{flops:.0} FLOP")
    } else {
        scaled(flops, 1e3, &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"])
    }
}

/// A count that may be large: `70.6 billion`.
pub(crate) fn large(count: f64) -> String {
    if count < 1e6 { format!("{count:.0}") } else { scaled(count / 1e6, 1e3, &["million", "billion", "trillion"]) }
}

/// `part` as a share of `whole`: `42%`.
pub(crate) fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// A number of things: `1 device`, `8 devices`.
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A figure with its change from an earlier one: `1.20 s (+20%)`.
pub(crate) fn change(before: f64, after: f64, unit: fn(f64) -> String) -> String {
    match 100.0 * (after / before - 1.0) {
        _ if before == after => format!("{} (same)", unit(after)),
        percent if percent.is_finite() => format!("{} ({percent:+.1}%)", unit(after)),
        _ => unit(after),
    }
}

/// A difference: `-12.5 ms`.
pub(crate) fn signed(amount: f64, unit: fn(f64) -> String) -> String {
    let sign = if amount < 0.0 { "-" } else { "+" };
    if amount == 0.0 { String::new() } else { format!("{sign}{}", unit(amount.abs())) }
}

/// Reads a duration such as `1.5s`, `20 ms` or `0.25`.
pub(crate) fn parse_seconds(text: &str) -> Result<f64, SyntaxError> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let units = [("", 1.0), ("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("µs", 1e-6), ("ns", 1e-9), ("min", 60.0)];
    let scale = units.iter().find(|(unit, _)| unit.eq_ignore_ascii_case(&text.trim()[number.len()..]));
    let seconds = scale.zip(number.trim().parse::<f64>().ok()).map(|((_, scale), number)| number * scale);
    let error = || SyntaxError(format!("`{text}` is not a time; write seconds, or a number and a unit such as 20ms"));
    seconds.filter(|seconds| (0.0..1e15).contains(seconds)).ok_or_else(error)
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.round() >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_keep_three_digits() {
        assert_eq!([12.0, 1536.0, 95.0 * 1024f64.powi(3)].map(bytes), ["12 B", "1.50 KiB", "95.0 GiB"]);
        assert_eq!([0.0, 0.000_999_9, 0.009_999, 4321.0].map(seconds), ["0 s", "1.00 ms", "10.0 ms", "4321 s"]);
        assert_eq!(flops(7.988e14), "799 TFLOP");
    }
}
