//! Splitting a batch into requests, and merging the per-record results of those requests.

use std::collections::BTreeMap;

use crate::error::{Error, Fate};
use crate::record::Batch;

/// The results of one [`Transport::send`](crate::Transport::send), by index in the batch.
///
/// Each record starts as not sent, so a code path that skips a record cannot report it as confirmed.
///
/// ```
/// # use consignor_transport::{Error, Fate, support::SendResults};
/// let mut results = SendResults::new(3);
/// results.set(0, Fate::Confirmed);
/// results.mark_in_flight(1);
/// let results = results.finish(|| Error::connection("the connection was lost"));
/// assert!(matches!(results[..], [Fate::Confirmed, Fate::InDoubt(_), Fate::NotSent(_)]));
/// ```
///
/// # Panics
/// The methods that change a record's state panic if `index` is out of bounds.
#[derive(Debug)]
pub struct SendResults(Vec<RecordState>);

#[derive(Debug, Clone)]
enum RecordState {
    NotSent,
    InFlight,
    Completed(Fate),
}

impl SendResults {
    /// The results of `record_count` records, none of which has been sent.
    #[inline]
    pub fn new(record_count: usize) -> Self {
        Self(vec![RecordState::NotSent; record_count])
    }

    /// The final results of a send that failed with `error` before it sent any record.
    pub fn fail_all(record_count: usize, error: Error) -> Vec<Fate> {
        vec![Fate::NotSent(error); record_count]
    }

    /// The result of the record at `index`, if it has one.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Fate> {
        match self.0.get(index)? {
            RecordState::Completed(result) => Some(result),
            RecordState::NotSent | RecordState::InFlight => None,
        }
    }

    /// [`get`](Self::get) for each record, in order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<&Fate>> {
        (0..self.0.len()).map(|index| self.get(index))
    }

    /// Whether the record at `index` was sent and has no result yet. It is false if `index` is out of bounds.
    #[inline]
    pub fn is_in_flight(&self, index: usize) -> bool {
        matches!(self.0.get(index), Some(RecordState::InFlight))
    }

    /// Records that the broker may have received the record at `index`. An existing result is kept.
    #[inline]
    pub fn mark_in_flight(&mut self, index: usize) {
        if let state @ RecordState::NotSent = &mut self.0[index] {
            *state = RecordState::InFlight;
        }
    }

    /// Returns the record at `index` to not sent. The broker must have stored no copy of it.
    pub fn reset(&mut self, index: usize) {
        self.0[index] = RecordState::NotSent;
    }

    /// Sets the result of the record at `index`, replacing any earlier one.
    #[inline]
    pub fn set(&mut self, index: usize, result: Fate) {
        self.0[index] = RecordState::Completed(result);
    }

    /// Sets the same result for all of `indices`, as for a request that succeeds or fails as a whole.
    pub fn set_all(&mut self, indices: impl IntoIterator<Item = usize>, result: &Fate) {
        indices.into_iter().for_each(|index| self.set(index, result.clone()));
    }

    /// Sets the results of the sub-batch [`batch.select(indices)`](Batch::select).
    pub fn merge(&mut self, indices: impl IntoIterator<Item = usize>, results: Vec<Fate>) {
        self.extend(indices.into_iter().zip(results));
    }

    /// Adds the result of another attempt at the record at `index`, by the rules of [`Fate::update`].
    #[inline]
    pub fn update(&mut self, index: usize, result: Fate) {
        match &mut self.0[index] {
            RecordState::Completed(previous) => previous.update(result),
            state => *state = RecordState::Completed(result),
        }
    }

    /// Returns one result for each record. A record without a result is in doubt if it is in flight, and otherwise
    /// not sent. `create_error` is called at most once, and only if there is such a record.
    pub fn finish(self, create_error: impl FnOnce() -> Error) -> Vec<Fate> {
        let error = std::cell::LazyCell::new(create_error);
        let results = self.0.into_iter().map(|state| match state {
            RecordState::Completed(result) => result,
            RecordState::InFlight => Fate::InDoubt(Error::clone(&error)),
            RecordState::NotSent => Fate::NotSent(Error::clone(&error)),
        });
        results.collect()
    }
}

/// Calls [`set`](SendResults::set) for each pair of an index and a result.
impl Extend<(usize, Fate)> for SendResults {
    fn extend<Pairs: IntoIterator<Item = (usize, Fate)>>(&mut self, pairs: Pairs) {
        pairs.into_iter().for_each(|(index, result)| self.set(index, result));
    }
}

/// Replaces the final `results` at `indices` with `resend_results`, the results of resending those records.
///
/// The first attempt must have stored none of them. Otherwise use [`Fate::update`], which preserves doubt.
pub fn replace_results(
    results: &mut [Fate],
    indices: impl IntoIterator<Item = usize>,
    resend_results: Vec<Fate>,
) {
    indices.into_iter().zip(resend_results).for_each(|(index, result)| results[index] = result);
}

/// Groups the indices of `batch` by destination, each group in ascending order. `get_destination` maps a topic's
/// address to its destination, such as a cluster node, and is called once for each run of consecutive records.
pub fn split_batch<'a, Destination: Ord>(
    batch: &'a Batch,
    mut get_destination: impl FnMut(&'a str) -> Destination,
) -> BTreeMap<Destination, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let mut start = 0;
    for (address, _, rows) in batch.runs() {
        groups.entry(get_destination(address)).or_default().extend(start..start + rows.len());
        start += rows.len();
    }
    groups
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::record::{Record, Records};
    use crate::spec::TopicSpec;

    #[test]
    fn sub_batch_results_are_merged_at_their_original_indices() {
        let mut records = Records::default();
        for topic in ["a", "a", "b", "a"] {
            records.push(&TopicSpec::new(topic), Record::default());
        }
        let batch = Batch::new(Arc::new(records), vec![0, 1, 2, 3], ["a".into(), "b".into()].into());
        let groups = split_batch(&batch, |address| address);
        assert_eq!(groups, BTreeMap::from([("a", vec![0, 1, 3]), ("b", vec![2])]));

        let mut results = SendResults::new(batch.len());
        let refused = Fate::Refused(Error::refused("denied"));
        results.merge(groups["a"].clone(), vec![Fate::Confirmed, refused, Fate::Confirmed]);
        let results = results.finish(|| Error::connection("lost"));
        assert!(matches!(
            results[..],
            [Fate::Confirmed, Fate::Refused(_), Fate::NotSent(_), Fate::Confirmed]
        ));
    }

    #[test]
    fn finish_creates_no_error_if_every_record_has_a_result() {
        let mut results = SendResults::new(2);
        results.set_all(0..2, &Fate::Confirmed);
        results.mark_in_flight(0);
        assert!(matches!(results.finish(|| unreachable!())[..], [Fate::Confirmed, Fate::Confirmed]));
    }

    #[test]
    fn update_preserves_doubt() {
        let mut results = SendResults::new(1);
        results.update(0, Fate::InDoubt(Error::connection("lost")));
        results.update(0, Fate::Refused(Error::refused("denied")));
        assert!(matches!(results.get(0), Some(Fate::InDoubt(Error::Refused(_)))));
    }
}
