//! The long polls that a consumer has in flight.
//!
//! Each poll is a task that outlives the `receive` call that spawned it. SQS also delivers to a poll whose client has
//! disconnected, and those messages would stay invisible for the whole lease.

use std::sync::Arc;
use std::time::Duration;

use consignor_transport::support::SizeEstimator;
use consignor_transport::{Error, FetchLimit};
use parking_lot::Mutex;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, timeout_at};

use crate::connection::clients::MAX_ENTRIES;
use crate::connection::queue::Queue;
use crate::consumer::size_guard::SizeGuard;
use crate::consumer::unacked::UnackedMessages;
use crate::wire::decode::get_message_size;

const MAX_POLLS: usize = 16;
/// With a delivery limit no response may be discarded, so only the number of polls bounds their memory.
const MAX_POLLS_WITH_DELIVERY_LIMIT: usize = 3;
/// A shutdown waits for the polls, so the wait time is short while messages arrive, and always far below SQS's 20 s.
const MIN_WAIT: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(4);
/// How long a full response waits for the concurrent polls. The runtime increases its prefetch only when one `receive`
/// reaches its limit, which takes several responses.
const BATCH_LINGER: Duration = Duration::from_millis(10);
const THROTTLE_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct Poller {
    queue: Arc<Queue>,
    unacked: Arc<Mutex<UnackedMessages>>,
    lease: Duration,
    has_delivery_limit: bool,
    running: JoinSet<PollResult>,
    /// The total number of messages that the running polls have requested.
    requested_count: usize,
    /// The target number of concurrent polls, which adapts to the backlog.
    concurrency: usize,
    wait_time: Duration,
    response_size: SizeEstimator,
}

struct PollResult {
    requested_count: usize,
    /// The number of received messages, and their size in bytes.
    result: Result<(usize, usize), Error>,
}

impl Poller {
    pub(crate) fn new(
        queue: Arc<Queue>,
        unacked: Arc<Mutex<UnackedMessages>>,
        lease: Duration,
        has_delivery_limit: bool,
    ) -> Self {
        Self {
            queue,
            unacked,
            lease,
            has_delivery_limit,
            running: JoinSet::new(),
            requested_count: 0,
            concurrency: 1,
            wait_time: MIN_WAIT,
            response_size: SizeEstimator::default(),
        }
    }

    /// Returns once there are prefetched messages, or a poll has ended without any.
    pub(crate) async fn fill(&mut self, limit: FetchLimit) -> Result<(), Error> {
        while let Some(join_result) = self.running.try_join_next() {
            self.handle_result(join_result)?;
        }
        if !self.unacked.lock().prefetched.is_empty() {
            return Ok(());
        }
        self.spawn_polls(limit);
        let is_limit_reached = self.requested_count >= limit.messages;
        let Some(join_result) = self.running.join_next().await else { return Ok(()) };
        let mut was_full = self.handle_result(join_result)?;
        let deadline = Instant::now() + BATCH_LINGER;
        while was_full
            && is_limit_reached
            && let Ok(Some(join_result)) = timeout_at(deadline, self.running.join_next()).await
        {
            was_full = self.handle_result(join_result)?;
        }
        Ok(())
    }

    /// Waits for all polls to end.
    pub(crate) async fn finish(&mut self) {
        while self.running.join_next().await.is_some() {}
        self.requested_count = 0;
        self.concurrency = 1;
        self.wait_time = MIN_WAIT;
    }

    fn spawn_polls(&mut self, limit: FetchLimit) {
        // Unlike SQS, moto delivers one FIFO message group to several concurrent polls.
        let must_serialize = self.queue.decoder.is_fifo && self.queue.clients.is_emulator;
        let max_count = if must_serialize { 1 } else { self.response_size.count_fitting(limit.bytes) };
        let max_polls = if self.has_delivery_limit { MAX_POLLS_WITH_DELIVERY_LIMIT } else { MAX_POLLS };
        let concurrency = self.concurrency.min(max_count).clamp(1, max_polls);
        while self.running.len() < concurrency && self.requested_count < limit.messages {
            let requested_count = MAX_ENTRIES.min(limit.messages - self.requested_count);
            let queue = self.queue.clone();
            let unacked = self.unacked.clone();
            let wait_time = self.wait_time;
            let lease = self.lease;
            let guard = (!self.has_delivery_limit).then(|| SizeGuard::new(unacked.clone()));
            self.requested_count += requested_count;
            self.running.spawn(async move {
                PollResult {
                    requested_count,
                    result: poll(&queue, &unacked, requested_count, wait_time, lease, guard).await,
                }
            });
        }
    }

    /// Adapts `concurrency` and `wait_time` to a poll's result, and returns whether the response was full.
    fn handle_result(&mut self, join_result: Result<PollResult, JoinError>) -> Result<bool, Error> {
        let PollResult { requested_count, result } = join_result.map_err(|error| {
            Error::connection("a `ReceiveMessage` task panicked or was cancelled")
                .caused_by(error.to_string())
        })?;
        self.requested_count -= requested_count;
        let (count, bytes) = result?;
        self.concurrency = if count >= requested_count { self.concurrency + 1 } else { self.concurrency - 1 }
            .clamp(1, MAX_POLLS);
        self.wait_time = if count > 0 { MIN_WAIT } else { MAX_WAIT.min(self.wait_time + MIN_WAIT) };
        self.response_size.record_size(bytes);
        Ok(count >= requested_count)
    }
}

async fn poll(
    queue: &Queue,
    unacked: &Mutex<UnackedMessages>,
    max_count: usize,
    wait_time: Duration,
    lease: Duration,
    guard: Option<SizeGuard>,
) -> Result<(usize, usize), Error> {
    let response = queue.poll_with_guard(max_count, wait_time, lease, guard.clone()).await;
    if let Some(response_bytes) = guard.as_ref().and_then(SizeGuard::get_discarded_bytes) {
        return Ok((0, response_bytes));
    }
    let messages = match response {
        // An error would make the runtime requeue all unacked messages, which takes more requests.
        Err(error @ Error::Refused(_)) if error.is_retryable() => {
            tracing::warn!(queue = queue.url, %error, "SQS rejected a receive request with a transient error; retrying");
            sleep(THROTTLE_DELAY).await;
            Vec::new()
        }
        other => other?,
    };
    let result = (messages.len(), messages.iter().map(get_message_size).sum());
    unacked.lock().insert_received(messages);
    Ok(result)
}
