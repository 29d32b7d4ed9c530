//! Attention over a paged cache. Lengths are data, so each sequence is taken to fill its row of the page table.

use shardwright_graph::{Description, Type};

use super::Call;
use super::known::{bytes, split_tables};

/// One query for each sequence. The pages of keys, of values and of any scales are `[heads, pages, tokens, size]`.
pub(super) fn paged(call: &Call) -> Option<Description> {
    let ([lengths, table, ..], [query, pages @ ..]) = split_tables(call) else { return None };
    let &[_, all_pages, page, _] = pages.first()?.shape() else { return None };
    describe(call, *query, pages, [lengths.elements(), table.elements(), all_pages, page])
}

/// Any number of queries for each sequence. Keys and values share pages of `[pages, tokens, heads, size]`.
pub(super) fn ragged(call: &Call) -> Option<Description> {
    let ([lengths, table, ..], [query, pages]) = split_tables(call) else { return None };
    let &[all_pages, page, _, _] = pages.shape() else { return None };
    describe(call, *query, &[*pages], [lengths.elements(), table.elements(), all_pages, page])
}

/// The `counts` are of the sequences, the pages in their table, the pages in the cache, and a page's tokens.
fn describe(call: &Call, query: Type, pages: &[Type], counts: [usize; 4]) -> Option<Description> {
    let [sequences, listed, all_pages, page] = counts.map(|count| count.max(1) as f64);
    let products = query.elements() as f64 * listed * page / sequences;
    let scores = products / (*query.shape().last()?).max(1) as f64;
    Some(Description {
        flops: Some((4.0 * products).into()),
        transcendentals: Some(scores.into()),
        bytes: Some((bytes(pages) * listed / all_pages + bytes(&[query]) + bytes(call.results)).into()),
        ..Description::default()
    })
}
