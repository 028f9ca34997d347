//! Drives batches through one producer, on the calling thread.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use consignor_transport::{Error, MAX_CACHED_TOPICS};

use crate::config::settings::Config;
use crate::connection::ffi::producer::Producer;
use crate::connection::threads::{BackgroundDrop, CONNECT_TIMEOUT, Deadline};
use crate::error::{create_unreachable_error, may_apply_to_whole_request};
use crate::producer::in_flight::{InFlightBatch, ReportContext};
use crate::producer::throttle::QueueThrottle;
use crate::topology::size_limits::SizeLimits;

/// How long a step waits for delivery reports, which is also how long a new batch may wait behind a slow one.
const FLUSH_INTERVAL: Duration = Duration::from_millis(2);
/// The timeout for the delivery reports of purged records, which need no broker.
const PURGE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long [`Producer::count_resends`] may be too high.
const RESEND_COUNT_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct Writer {
    producer: BackgroundDrop<Arc<Producer>>,
    size_limits: Arc<SizeLimits>,
    throttle: QueueThrottle,
    /// Oldest first, which is the order in which their records are queued.
    batches: Vec<InFlightBatch>,
    next_token: usize,
    /// Why the producer was purged. That leaves gaps in its sequence numbers, so it writes no more.
    purge_error: Option<Error>,
    /// librdkafka caches a topic as missing long after it is recreated.
    has_missing_topic: bool,
    /// The resend count when no record was last in flight. A later resend may concern any record queued since.
    baseline_resend_count: usize,
    /// Whether a resend has occurred since then. A writer that is never idle would report all later failures as in
    /// doubt, so it is replaced.
    has_resent: bool,
    /// librdkafka keeps state for each of these topics until the client is dropped.
    topics: HashSet<Box<str>>,
}

impl Writer {
    pub(super) fn connect(
        config: &Config,
        transactional_id: Option<&str>,
        size_limits: Arc<SizeLimits>,
        deadline: Deadline,
    ) -> Result<Self, Error> {
        let producer =
            BackgroundDrop::new(Arc::new(Producer::new(&config.create_producer_config(transactional_id)?)?));
        // librdkafka requests its producer id after each metadata response, or else every 500 ms. The first response
        // may leave it without a connection, since it disconnects from the bootstrap server.
        for _ in 0..2 {
            producer.connect(deadline.remaining().min(CONNECT_TIMEOUT))?;
        }
        let throttle = QueueThrottle::new(config.batch_bytes());
        Ok(Self {
            producer,
            size_limits,
            throttle,
            batches: Vec::new(),
            next_token: 0,
            purge_error: None,
            has_missing_topic: false,
            baseline_resend_count: 0,
            has_resent: false,
            topics: HashSet::new(),
        })
    }

    pub(super) fn producer(&self) -> &Arc<Producer> {
        &self.producer
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.batches.is_empty()
    }

    pub(super) fn was_purged(&self) -> bool {
        self.purge_error.is_some()
    }

    /// Whether further batches need a new writer.
    pub(super) fn needs_replacement(&self) -> bool {
        self.was_purged()
            || self.has_missing_topic
            || self.has_resent
            || self.topics.len() > MAX_CACHED_TOPICS
            || self.producer.has_fatal_error()
    }

    pub(super) fn add(&mut self, mut in_flight: InFlightBatch) {
        if in_flight.deadline.is_expired() {
            let error = in_flight.create_timeout_error();
            return in_flight.finish(|| error);
        }
        if !self.is_busy() {
            self.baseline_resend_count = self.producer.count_resends();
        }
        let mut previous_topic = "";
        for topic in in_flight.list_topics() {
            if topic != previous_topic && !self.topics.contains(topic) {
                self.topics.insert(topic.into());
            }
            previous_topic = topic;
        }
        in_flight.first_token = self.next_token;
        self.next_token = self.next_token.wrapping_add(in_flight.len());
        self.batches.push(in_flight);
    }

    /// Queues records, flushes for at most `FLUSH_INTERVAL`, and sends the results of completed batches.
    pub(super) fn step(&mut self) {
        self.enqueue();
        self.producer.flush(FLUSH_INTERVAL);
        self.collect_reports();
        if let Some(error) = self.find_expired_error() {
            self.fail_all(error);
        }
    }

    pub(super) fn enqueue(&mut self) {
        if self.batches.iter().all(|in_flight| in_flight.queued_count == 0) {
            self.throttle.reset();
        }
        for in_flight in &mut self.batches {
            if !in_flight.enqueue(&self.producer, &mut self.throttle, &self.size_limits) {
                break;
            }
        }
    }

    fn collect_reports(&mut self) {
        // The reports of one produce request always come together.
        let mut events = self.producer.lock_events();
        let reports = &mut events.reports;
        let is_error_shared =
            reports.iter().filter(|report| may_apply_to_whole_request(report.code)).count() > 1;
        let context = ReportContext { purge_error: self.purge_error.as_ref(), is_error_shared };
        for report in reports.drain(..) {
            self.batches.iter_mut().any(|in_flight| in_flight.handle_report(&report, &context));
        }
        drop(events);
        while let Some(index) = self.batches.iter().position(InFlightBatch::is_done) {
            let in_flight = self.batches.remove(index);
            self.has_missing_topic |= in_flight.has_missing_topic();
            in_flight.lower_size_limits(&self.size_limits);
            self.finish(in_flight, || Error::connection("librdkafka returned no delivery report"));
        }
    }

    fn finish(&mut self, mut in_flight: InFlightBatch, error: impl Fn() -> Error) {
        if in_flight.has_unpersisted_records() && (self.has_resent || self.detect_resends()) {
            self.has_resent = true;
            in_flight.mark_unpersisted_in_doubt();
        }
        in_flight.finish(error);
    }

    fn detect_resends(&self) -> bool {
        let deadline = Deadline::after(RESEND_COUNT_TIMEOUT);
        while self.producer.count_resends() > self.baseline_resend_count {
            if deadline.is_expired() {
                return true;
            }
            std::thread::sleep(FLUSH_INTERVAL);
        }
        false
    }

    fn find_expired_error(&self) -> Option<Error> {
        let events = self.producer.lock_events();
        self.batches.iter().find_map(|in_flight| {
            if events.is_disconnected && in_flight.reconnect_deadline.is_expired() {
                return Some(create_unreachable_error(events.last_error.clone()));
            }
            in_flight.deadline.is_expired().then(|| in_flight.create_timeout_error())
        })
    }

    /// Fails all batches with `error`. Only a purge prevents a queued record from being sent later, and it applies to
    /// all records.
    fn fail_all(&mut self, error: Error) {
        self.purge_error = Some(error.clone());
        self.producer.purge();
        self.producer.flush(PURGE_TIMEOUT);
        self.collect_reports();
        std::mem::take(&mut self.batches)
            .into_iter()
            .for_each(|in_flight| self.finish(in_flight, || error.clone()));
    }
}
