//! Decides whether each sent row is deleted, parked, or retried after a backoff. No I/O, and no clock.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use consignor::{BatchFailure, Error};
use consignor_transport::support::{BlockedKeys, compute_backoff_delay};
use tokio::time::Instant;

use crate::rows::RowBatch;

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);
/// A topic's state is dropped if it has not failed for this long after the end of its backoff.
const STATE_TTL: Duration = Duration::from_secs(60);
/// With this many rows in backoff, the whole topic is paused.
const MAX_BACKOFF_ROWS: usize = 10_000;

pub(super) fn get_retry_delay(failure_count: u32) -> Duration {
    compute_backoff_delay(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY, failure_count)
}

/// The backoff state of each topic that has failed recently.
#[derive(Default)]
pub(super) struct RetryTracker(HashMap<String, TopicBackoff>);

struct TopicBackoff {
    failure_count: u32,
    retry_at: Instant,
    /// The rows in backoff. Each blocks its key.
    seqs: Vec<i64>,
    is_topic_paused: bool,
    /// For each permanently rejected row, whether another row of the topic has been confirmed since the rejection.
    rejected_rows: HashMap<i64, bool>,
}

/// The topics and rows that a cycle skips.
#[derive(Default)]
pub(super) struct BackoffFilter {
    pub(super) topics: Vec<String>,
    pub(super) seqs: Vec<i64>,
    pub(super) next_retry_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct BatchOutcome {
    pub(super) confirmed: Vec<i64>,
    pub(super) parked: Vec<(i64, Error)>,
    /// The first error of the rows that will be retried.
    pub(super) retry_error: Option<Error>,
    /// Whether the broker is unreachable, so that other rows would fail too.
    pub(super) is_outage: bool,
}

impl RetryTracker {
    pub(super) fn create_filter(&mut self, now: Instant) -> BackoffFilter {
        self.0.retain(|_, backoff| now < backoff.retry_at + STATE_TTL);
        let mut filter = BackoffFilter::default();
        for (topic, backoff) in self.0.iter().filter(|(_, backoff)| now < backoff.retry_at) {
            if backoff.is_topic_paused {
                filter.topics.push(topic.clone());
            } else {
                filter.seqs.extend(&backoff.seqs);
            }
            filter.next_retry_at = Some(
                filter.next_retry_at.map_or(backoff.retry_at, |earliest| earliest.min(backoff.retry_at)),
            );
        }
        filter
    }

    pub(super) fn classify_results(
        &mut self,
        batch: &RowBatch,
        failure: Option<&BatchFailure>,
        now: Instant,
    ) -> BatchOutcome {
        let get_error = |row| failure.and_then(|failure| failure.error_at(row));
        let confirmed = (0..batch.seqs.len()).filter(|&row| get_error(row).is_none());
        let mut outcome = BatchOutcome {
            confirmed: confirmed.clone().map(|row| batch.seqs[row]).collect(),
            ..BatchOutcome::default()
        };
        if failure.is_none() && self.0.is_empty() {
            return outcome;
        }
        let confirmed_topics: HashSet<_> = confirmed.map(|row| batch.records.get(row).topic).collect();
        for (_, backoff) in self.0.iter_mut().filter(|(topic, _)| confirmed_topics.contains(topic.as_str())) {
            backoff.rejected_rows.values_mut().for_each(|is_other_confirmed| *is_other_confirmed = true);
        }

        let mut blocked_keys = BlockedKeys::default();
        for &row in failure.map_or(&[][..], BatchFailure::to_republish) {
            let seq = batch.seqs[row];
            let record = batch.records.get(row);
            let is_first_of_key = blocked_keys.block(record);
            let Some(error) = get_error(row).filter(|_| is_first_of_key) else { continue };
            if matches!(error, Error::Connection(_)) && outcome.confirmed.is_empty() {
                outcome.retry_error = Some(error.clone());
                outcome.is_outage = true;
            } else if self.is_poison(record.topic, seq, error, confirmed_topics.contains(record.topic)) {
                outcome.parked.push((seq, error.clone()));
            } else {
                self.schedule_retry(record.topic, seq, error, now);
                outcome.retry_error.get_or_insert_with(|| error.clone());
            }
        }
        outcome
    }

    /// Invalid credentials or a missing permission reject every row permanently, so a rejection identifies a poison row
    /// only if the topic accepts other rows.
    fn is_poison(&mut self, topic: &str, seq: i64, error: &Error, is_other_confirmed: bool) -> bool {
        let was_other_confirmed =
            self.0.get_mut(topic).and_then(|backoff| backoff.rejected_rows.remove(&seq));
        // A topic that accepts other rows exists, so it rejects this row's key, as a standard SNS topic does.
        if matches!(error, Error::Topology(_)) {
            return is_other_confirmed && !error.is_retryable();
        }
        may_be_caused_by_row(error)
            && (matches!(error, Error::TooLarge(_))
                || is_other_confirmed
                || was_other_confirmed == Some(true))
    }

    fn schedule_retry(&mut self, topic: &str, seq: i64, error: &Error, now: Instant) {
        let backoff = self.0.entry(topic.to_owned()).or_insert_with(|| TopicBackoff {
            failure_count: 0,
            retry_at: now,
            seqs: Vec::new(),
            is_topic_paused: false,
            rejected_rows: HashMap::new(),
        });
        if backoff.retry_at <= now {
            let has_recovered = now > backoff.retry_at + MAX_RETRY_DELAY && backoff.rejected_rows.is_empty();
            backoff.failure_count = if has_recovered { 1 } else { backoff.failure_count.saturating_add(1) };
            backoff.retry_at = now + get_retry_delay(backoff.failure_count);
            backoff.is_topic_paused = false;
            backoff.seqs.clear();
        }
        backoff.seqs.push(seq);
        backoff.is_topic_paused |=
            matches!(error, Error::Topology(_)) || backoff.seqs.len() >= MAX_BACKOFF_ROWS;
        if may_be_caused_by_row(error) && backoff.rejected_rows.len() < MAX_BACKOFF_ROWS {
            backoff.rejected_rows.insert(seq, false);
        }
    }
}

fn may_be_caused_by_row(error: &Error) -> bool {
    !error.is_retryable() && !matches!(error, Error::Topology(_) | Error::Connection(_))
}

#[cfg(test)]
mod tests {
    use consignor::{Record, TopicSpec};
    use consignor_transport::Fate;

    use super::*;

    /// Classifies `rows`, each a sequence number, a topic and an optional error. Returns the parked sequence numbers.
    fn get_parked_seqs(
        retry_tracker: &mut RetryTracker,
        now: Instant,
        rows: &[(i64, &'static str, Option<&Error>)],
    ) -> Vec<i64> {
        let mut batch = RowBatch::default();
        let mut results = Vec::new();
        for &(seq, topic, error) in rows {
            batch.seqs.push(seq);
            batch.records.push(&TopicSpec::new(topic), Record::default());
            results.push(error.cloned().map_or(Fate::Confirmed, Fate::Refused));
        }
        let outcome =
            retry_tracker.classify_results(&batch, BatchFailure::check(results).err().as_ref(), now);
        outcome.parked.iter().map(|(seq, _)| *seq).collect()
    }

    #[test]
    fn a_rejection_parks_a_row_only_once_its_topic_has_accepted_another() {
        let mut retry_tracker = RetryTracker::default();
        let now = Instant::now();
        let denied = Error::refused("denied");
        assert!(
            get_parked_seqs(&mut retry_tracker, now, &[(1, "a", Some(&denied)), (2, "b", None)]).is_empty()
        );
        assert_eq!(retry_tracker.create_filter(now).seqs, [1]);
        assert!(
            get_parked_seqs(&mut retry_tracker, now + INITIAL_RETRY_DELAY, &[(1, "a", Some(&denied))])
                .is_empty()
        );
        assert!(get_parked_seqs(&mut retry_tracker, now + INITIAL_RETRY_DELAY, &[(3, "a", None)]).is_empty());
        let later = now + MAX_RETRY_DELAY;
        assert_eq!(
            get_parked_seqs(&mut retry_tracker, later, &[(1, "a", Some(&denied)), (4, "a", Some(&denied))]),
            [1]
        );
    }

    #[test]
    fn only_an_oversized_row_is_parked_without_other_rows() {
        let mut retry_tracker = RetryTracker::default();
        let now = Instant::now();
        let large = Error::too_large("large");
        let missing = Error::topology("missing");
        let full = Error::refused("full").retryable(true);
        let rows = [(1, "a", Some(&large)), (2, "b", Some(&missing)), (3, "c", Some(&full)), (4, "c", None)];
        assert_eq!(get_parked_seqs(&mut retry_tracker, now, &rows), [1]);
        let filter = retry_tracker.create_filter(now);
        assert_eq!((filter.topics, filter.seqs), (vec!["b".into()], vec![3]));
        assert_eq!(retry_tracker.create_filter(now + INITIAL_RETRY_DELAY).next_retry_at, None);
    }

    #[test]
    fn a_permanent_topology_error_parks_a_row_if_its_topic_accepts_another_in_the_same_cycle() {
        let mut retry_tracker = RetryTracker::default();
        let now = Instant::now();
        let unordered = Error::topology("not FIFO");
        assert!(get_parked_seqs(&mut retry_tracker, now, &[(1, "a", Some(&unordered))]).is_empty());
        assert_eq!(
            get_parked_seqs(
                &mut retry_tracker,
                now + INITIAL_RETRY_DELAY,
                &[(1, "a", Some(&unordered)), (2, "a", None)]
            ),
            [1]
        );
    }

    #[test]
    fn a_topic_that_rejects_every_row_is_paused() {
        let mut retry_tracker = RetryTracker::default();
        let now = Instant::now();
        let full = Error::refused("full").retryable(true);
        let rows: Vec<_> = (0..MAX_BACKOFF_ROWS as i64).map(|seq| (seq, "a", Some(&full))).collect();
        assert!(get_parked_seqs(&mut retry_tracker, now, &rows).is_empty());
        let filter = retry_tracker.create_filter(now);
        assert_eq!((filter.topics, filter.seqs), (vec!["a".into()], vec![]));
    }
}
