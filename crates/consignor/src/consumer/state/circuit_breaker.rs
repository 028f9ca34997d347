//! Distinguishes an outage from poison messages, so that an outage does not move the backlog to the dead-letter queue.

use std::time::{Duration, Instant};

use consignor_transport::support::compute_backoff_delay;

use crate::circuit_breaker::CircuitBreaker;

const INITIAL_COOL_DOWN: Duration = Duration::from_secs(10);
const MAX_COOL_DOWN: Duration = Duration::from_mins(5);
/// How long a subscription must have no message before an open circuit closes. A queue with a delivery limit has none
/// between two fetches even if there is a backlog, and closing then would dead-letter all of it.
const MIN_IDLE_DURATION: Duration = Duration::from_secs(2);

/// The state of one [`CircuitBreaker`].
#[derive(Clone, Copy)]
pub(super) struct Circuit {
    config: CircuitBreaker,
    /// The messages that were dead-lettered for exhausted attempts since the latest success.
    exhausted_count: u32,
    /// The highest number of a call that has succeeded.
    latest_successful_call: u64,
    /// Set while the circuit is open: when it next lets a message be dead-lettered.
    cool_down_end: Option<Instant>,
    /// Set while the circuit is open and the subscription has no unacked message.
    idle_since: Option<Instant>,
}

impl Circuit {
    pub(super) fn new(config: CircuitBreaker) -> Self {
        Self { config, exhausted_count: 0, latest_successful_call: 0, cool_down_end: None, idle_since: None }
    }

    /// False while the subscription is idle, since nothing is retrying.
    pub(super) fn is_open(&self) -> bool {
        self.cool_down_end.is_some() && self.idle_since.is_none()
    }

    /// Closes the circuit, unless a later call than `call` has already succeeded.
    #[inline]
    pub(super) fn on_success(&mut self, call: u64) {
        if call > self.latest_successful_call {
            self.latest_successful_call = call;
            if self.exhausted_count > 0 {
                self.close();
            }
        }
    }

    /// Returns whether to dead-letter a message whose attempts are exhausted. `has_probe` tells whether a message that
    /// was never tried is available.
    pub(super) fn on_exhausted(&mut self, first_failure_call: u64, has_probe: bool, now: Instant) -> bool {
        // If a call that started after the message's first failure has succeeded, the message causes its own failure.
        let is_poison = self.latest_successful_call > first_failure_call;
        let is_suspended = self.cool_down_end.is_some_and(|end| now < end || has_probe);
        if is_suspended {
            return is_poison;
        }
        self.exhausted_count = self.exhausted_count.saturating_add(1);
        if let Some(excess_count) =
            self.config.threshold.and_then(|threshold| self.exhausted_count.checked_sub(threshold))
        {
            let cool_down = compute_backoff_delay(INITIAL_COOL_DOWN, MAX_COOL_DOWN, excess_count + 1);
            self.cool_down_end = Some(now + cool_down);
        }
        true
    }

    /// Called when the last unacked message has been acked.
    pub(super) fn on_idle(&mut self, now: Instant) {
        self.idle_since = self.cool_down_end.and(self.idle_since.or(Some(now)));
    }

    pub(super) fn on_fetched(&mut self, now: impl Fn() -> Instant) {
        if self.idle_since.take().is_some_and(|idle_since| now() - idle_since >= MIN_IDLE_DURATION) {
            self.close();
        }
    }

    fn close(&mut self) {
        *self = Self { latest_successful_call: self.latest_successful_call, ..Self::new(self.config) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_circuit(now: Instant) -> Circuit {
        let mut circuit = Circuit::new(CircuitBreaker::new(2));
        for is_open in [false, true] {
            assert!(circuit.on_exhausted(1, false, now));
            assert_eq!(circuit.is_open(), is_open);
        }
        circuit
    }

    #[test]
    fn an_open_circuit_releases_one_message_per_doubling_cool_down() {
        let start = Instant::now();
        let mut circuit = open_circuit(start);
        let releases =
            (0..1000).filter(|&second| circuit.on_exhausted(1, false, start + Duration::from_secs(second)));
        assert_eq!(Vec::from_iter(releases), [10, 30, 70, 150, 310, 610, 910]);
    }

    #[test]
    fn an_open_circuit_releases_nothing_while_it_has_a_probe() {
        let start = Instant::now();
        assert!(!open_circuit(start).on_exhausted(1, true, start + Duration::from_hours(1)));
    }

    #[test]
    fn an_open_circuit_closes_when_idle_and_not_between_two_fetches() {
        let start = Instant::now();
        for (idle_millis, is_open) in [(100, true), (2000, false)] {
            let mut circuit = open_circuit(start);
            circuit.on_idle(start);
            assert!(!circuit.is_open());
            circuit.on_fetched(|| start + Duration::from_millis(idle_millis));
            assert_eq!(circuit.is_open(), is_open);
        }
    }

    #[test]
    fn a_disabled_circuit_never_opens() {
        let mut circuit = Circuit::new(CircuitBreaker::disabled());
        assert!((0..100).all(|_| circuit.on_exhausted(1, true, Instant::now())) && !circuit.is_open());
    }
}
