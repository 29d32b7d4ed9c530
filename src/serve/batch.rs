//! Finding the largest batch with few plans.

use crate::Error;

/// The greatest number up to `most` whose `load` is at most one, or zero. The load grows about linearly.
pub(super) fn greatest(most: usize, mut load: impl FnMut(usize) -> Result<f64, Error>) -> Result<usize, Error> {
    let (mut low, mut high) = ((1, load(1)?), None::<(usize, f64)>);
    if low.1 > 1.0 {
        return Ok(0);
    }
    let first = low;
    for round in 1.. {
        let end = high.map_or(most, |(number, _)| number - 1);
        if low.0 >= end {
            break;
        }
        let other = high.unwrap_or(first);
        let aim = low.0 as f64 + (1.0 - low.1) * (other.0 as f64 - low.0 as f64) / (other.1 - low.1);
        let guess = match high {
            _ if round == 1 => 64,
            // Padding makes steps, on which interpolation alone would crawl.
            Some(_) if round % 3 == 0 => low.0.midpoint(end + 1),
            _ if aim >= low.0 as f64 => aim as usize,
            _ => end,
        };
        let guess = guess.clamp(low.0 + 1, end);
        match load(guess)? {
            over if over > 1.0 => high = Some((guess, over)),
            within => low = (guess, within),
        }
    }
    Ok(low.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_greatest_is_exact_also_where_the_load_has_steps() {
        for (limit, tile) in [(0, 1), (1, 1), (37, 1), (5000, 1), (300, 128), (99_999, 8)] {
            let load = |number: usize| (900 + number.next_multiple_of(tile)) as f64 / (900 + limit) as f64;
            assert_eq!(greatest(10_000, |number| Ok(load(number))).unwrap(), (limit / tile * tile).min(10_000));
        }
    }
}
