//! Where to cut a line of ops: at the thinnest places that still give chunks of about the same cost.

use super::CutError;
use super::line::Cost;

/// How much more than its even share the costliest chunk may cost before thicker places are tried.
const IMBALANCE: f64 = 1.3;

/// A place where the line can be cut.
#[derive(Clone, Copy)]
struct Place {
    /// The first position after it.
    position: usize,
    cost_before: f64,
    crossing: i128,
}

/// The chunk of each position, given its cost and the bytes that cross just before it.
pub(super) fn chunks(costs: &[Cost], crossing: &[i128], count: usize) -> Result<Vec<usize>, CutError> {
    // Each chunk gets a matrix product, so of the places between two products only the thinnest matters.
    let (mut places, mut thinnest, mut total, mut products) = (Vec::new(), None::<Place>, 0.0, 0);
    for (position, (cost, &crossing)) in costs.iter().zip(crossing).enumerate() {
        if products > 0 && thinnest.is_none_or(|place| crossing < place.crossing) {
            thinnest = Some(Place { position, cost_before: total, crossing });
        }
        if cost.matrix_flops > 0.0 {
            places.extend(thinnest.take());
            products += 1;
        }
        // A chip does hundreds of FLOPs in the time of a byte, so here bytes only break ties.
        total += cost.matrix_flops + cost.bytes;
    }

    let mut limits: Vec<_> = places.iter().map(|place| place.crossing).collect();
    limits.sort_unstable();
    limits.dedup();
    let end = Place { position: costs.len(), cost_before: total, crossing: 0 };
    let allowed = |limit| Vec::from_iter(places.iter().copied().filter(|place| place.crossing <= limit).chain([end]));
    let too_shallow = CutError::TooShallow { places: products, chunks: count };
    let even_enough = IMBALANCE * total / count as f64;

    // There may be a limit for each layer. Those that leave a stretch too costly for the answer need no try.
    let unlimited = most_even(&allowed(i128::MAX), count).ok_or(too_shallow.clone())?;
    let at_most = even_enough.max(costliest(&unlimited));
    let hopeless = limits.partition_point(|&limit| costliest(&allowed(limit)) > at_most);
    let mut best: Option<(f64, Vec<Place>)> = None;
    for ends in limits[hopeless..].iter().filter_map(|&limit| most_even(&allowed(limit), count)) {
        let cost = costliest(&ends);
        if best.as_ref().is_none_or(|(least, _)| cost < *least) {
            best = Some((cost, ends));
        }
        if cost <= even_enough {
            break;
        }
    }
    let (_, ends) = best.ok_or(too_shallow)?;
    Ok((0..costs.len()).map(|position| ends.partition_point(|end| end.position <= position)).collect())
}

/// The highest cost among the chunks with these `ends`.
fn costliest(ends: &[Place]) -> f64 {
    let starts = [0.0].into_iter().chain(ends.iter().map(|end| end.cost_before));
    ends.iter().zip(starts).map(|(end, start)| end.cost_before - start).fold(0.0, f64::max)
}

/// The ends of the `count` chunks whose squared costs have the least sum. The last of `places` is the end of the line.
fn most_even(places: &[Place], count: usize) -> Option<Vec<Place>> {
    let spare = places.len().checked_sub(count)?;
    // For each number of chunks and each place where they end: the least sum, and where the last of them starts.
    let mut table = vec![Vec::from_iter(places.iter().map(|place| (place.cost_before.powi(2), 0)))];
    for earlier in 1..count {
        let mut row = vec![(f64::INFINITY, 0); places.len()];
        // Squares are convex, so a later end never has an earlier start: the middle end's divides those of the rest.
        let mut pending = vec![(earlier..earlier + spare + 1, earlier - 1..earlier + spare)];
        while let Some((ends, starts)) = pending.pop() {
            let end = ends.start.midpoint(ends.end);
            for start in starts.start..starts.end.min(end) {
                let sum = table[earlier - 1][start].0 + (places[end].cost_before - places[start].cost_before).powi(2);
                if sum < row[end].0 {
                    row[end] = (sum, start);
                }
            }
            let start = row[end].1;
            let halves = [(ends.start..end, starts.start..start + 1), (end + 1..ends.end, start..starts.end)];
            pending.extend(halves.into_iter().filter(|(ends, _)| !ends.is_empty()));
        }
        table.push(row);
    }
    let mut end = places.len() - 1;
    let mut ends = Vec::new();
    for row in table.iter().rev() {
        ends.push(places[end]);
        end = row[end].1;
    }
    ends.reverse();
    Some(ends)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn products(flops: impl IntoIterator<Item = f64>) -> Vec<Cost> {
        flops.into_iter().map(|matrix_flops| Cost { matrix_flops, bytes: 0.0 }).collect()
    }

    fn sizes(chunks: &[usize]) -> Vec<usize> {
        chunks.chunk_by(|one, next| one == next).map(<[_]>::len).collect()
    }

    #[test]
    fn a_line_that_thickens_is_cut_as_early_as_balance_allows() {
        let chunks = chunks(&products([1.0; 20_001]), &Vec::from_iter(0..20_001), 4).unwrap();
        // The last chunk takes all that it may, which is 1.3 times a quarter, and the others share the rest.
        let mut sizes = sizes(&chunks);
        sizes[..3].sort_unstable();
        assert_eq!(sizes, [4500, 4500, 4501, 6500]);
    }

    #[test]
    fn a_line_that_cannot_be_even_gets_its_least_costly_cut() {
        let chunks = chunks(&products([1.0, 1.0, 1.0, 20.0, 1.0]), &[0, 1, 2, 3, 4], 2).unwrap();
        assert_eq!(sizes(&chunks), [3, 2]);
    }

    #[test]
    fn no_cut_into_three_has_a_lower_sum_of_squares() {
        for length in 3..40 {
            let cost_before = |position: usize| (0..position).map(|at| (at * length % 7 + 1).pow(2) as f64).sum();
            let place = |position| Place { position, cost_before: cost_before(position), crossing: 0 };
            let places = Vec::from_iter((1..=length).map(place));
            let squares = |one: usize, other: usize| -> f64 {
                [0, one, other, length].windows(2).map(|it| (cost_before(it[1]) - cost_before(it[0])).powi(2)).sum()
            };
            let all = (2..length).flat_map(|other| (1..other).map(move |one| (one, other)));
            let least = all.map(|(one, other)| squares(one, other)).fold(f64::INFINITY, f64::min);
            let ends = most_even(&places, 3).unwrap();
            assert_eq!(squares(ends[0].position, ends[1].position), least);
        }
    }
}
