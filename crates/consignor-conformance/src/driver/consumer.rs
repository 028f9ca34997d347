//! The driver of a [`Source`].

use std::sync::Arc;
use std::time::Duration;

use consignor_transport::{
    Batch, ConsumerMode, Deliveries, Error, FetchLimit, LockAttempt, Position, Source,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::REQUEST_TIMEOUT;
use super::batch::parse_number;

const MAX_FETCH_BYTES: usize = 16 << 20;
const RESET_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Calls one consumer's [`Source`] directly. Clones share the consumer.
///
/// The receiving methods run the consumer lock's standby loop, and renew the lease while they wait. Between calls
/// nothing renews the lease, so a test can let it expire.
#[derive(Clone)]
pub struct ConsumerDriver {
    source: Arc<dyn Source>,
    state: Arc<Mutex<LockState>>,
}

struct LockState {
    /// The argument of the next `reset`.
    next_mode: ConsumerMode,
    /// Whether the lock has been acquired since the last `reset`. It may have expired since.
    is_acquired: bool,
}

impl ConsumerDriver {
    pub(super) fn new(source: Arc<dyn Source>, mode: ConsumerMode) -> Self {
        Self { source, state: Arc::new(Mutex::new(LockState { next_mode: mode, is_acquired: false })) }
    }

    /// The adapter's consumer, for single calls such as `extend` and `backlog`. Reset it only through the driver.
    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    /// Runs the standby loop until this consumer owns the lock, if its mode requires the lock. A denied lock is an
    /// error.
    pub async fn wait_until_active(&self) -> Result<(), Error> {
        self.run_with_renewal(self.acquire_lock()).await
    }

    /// Waits until this consumer is active, and then calls [`Source::receive`] once. The result may be empty.
    pub async fn try_fetch(&self, limit: FetchLimit) -> Result<Deliveries, Error> {
        self.run_with_renewal(async {
            self.acquire_lock().await?;
            self.source.receive(limit).await
        })
        .await
    }

    /// Receives exactly `count` messages, and returns them as the adapter has batched them.
    pub async fn try_receive_deliveries(&self, count: usize) -> Result<Vec<Deliveries>, Error> {
        self.run_with_renewal(async {
            self.acquire_lock().await?;
            let mut batches = Vec::new();
            let mut remaining_count = count;
            while remaining_count > 0 {
                let deliveries =
                    self.source.receive(FetchLimit::new(remaining_count, MAX_FETCH_BYTES)).await?;
                remaining_count =
                    remaining_count.checked_sub(deliveries.len()).expect("receive exceeded its limit");
                batches.push(deliveries);
            }
            Ok(batches)
        })
        .await
    }

    /// Receives exactly `count` messages, and returns their [numbers](parse_number) and positions.
    pub async fn try_receive(&self, count: usize) -> Result<(Vec<u64>, Vec<Position>), Error> {
        let batches = self.try_receive_deliveries(count).await?;
        let messages = batches.iter().flat_map(|deliveries| {
            (0..deliveries.len()).map(|index| {
                let payload = deliveries.records().get(index).payload.unwrap_or_default();
                (parse_number(payload), deliveries.position(index))
            })
        });
        Ok(messages.collect())
    }

    /// [`try_receive`](Self::try_receive), which must succeed.
    pub async fn receive(&self, count: usize) -> (Vec<u64>, Vec<Position>) {
        self.try_receive(count).await.expect("receive failed")
    }

    /// Like [`receive`](Self::receive), but responds to a revocation or a retryable error as the runtime does: it
    /// resets, which requeues all unacked messages, and starts again.
    pub async fn receive_with_resets(&self, count: usize) -> (Vec<u64>, Vec<Position>) {
        loop {
            tokio::select! {
                result = self.try_receive(count) => match result {
                    Ok(messages) => return messages,
                    Err(error) => assert!(error.is_retryable(), "receive failed permanently: {error:?}"),
                },
                _ = self.source.revoked() => {}
            }
            self.reset().await;
        }
    }

    /// Receives and acks exactly `count` messages, and returns their numbers.
    pub async fn receive_and_ack(&self, count: usize) -> Vec<u64> {
        let (numbers, positions) = self.receive(count).await;
        self.ack(&positions).await.expect("ack failed");
        numbers
    }

    /// Calls [`Source::ack`].
    pub async fn ack(&self, positions: &[Position]) -> Result<(), Error> {
        self.source.ack(positions, REQUEST_TIMEOUT).await
    }

    /// Calls [`Source::commit`].
    pub async fn commit(&self, batch: Batch, acks: &[Position]) -> Result<(), Error> {
        self.source.commit(batch, acks, REQUEST_TIMEOUT).await
    }

    /// Calls [`Source::reset`] once. Later resets use `mode` too.
    pub async fn try_reset_to(&self, mode: ConsumerMode) -> Result<(), Error> {
        *self.state.lock() = LockState { next_mode: mode, is_acquired: false };
        self.source.reset(mode).await
    }

    /// Calls [`Source::reset`] once, with the mode that the runtime would request.
    pub async fn try_reset(&self) -> Result<(), Error> {
        let mode = self.state.lock().next_mode;
        self.try_reset_to(mode).await
    }

    /// Repeats [`try_reset`](Self::try_reset) while its error is retryable.
    pub async fn reset(&self) {
        while let Err(error) = self.try_reset().await {
            assert!(error.is_retryable(), "reset failed permanently: {error:?}");
            sleep(RESET_RETRY_DELAY).await;
        }
    }

    /// Calls [`Source::close`].
    pub async fn close(&self) {
        self.source.close().await;
    }

    async fn acquire_lock(&self) -> Result<(), Error> {
        let Some(lock) = self.source.consumer_lock().filter(|lock| lock.mode() == ConsumerMode::Exclusive)
        else {
            return Ok(());
        };
        self.state.lock().next_mode = ConsumerMode::Exclusive;
        while !self.state.lock().is_acquired {
            match lock.try_acquire().await? {
                LockAttempt::Acquired => self.state.lock().is_acquired = true,
                LockAttempt::Denied(error) => return Err(error),
                _ => lock.wait_for_release().await?,
            }
        }
        Ok(())
    }

    /// Calls `extend` three times per lease until `operation` completes. A running `extend` is awaited, because the
    /// contract allows cancellation only before a reset.
    async fn run_with_renewal<T>(
        &self,
        operation: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let Some(lease) = self.source.lease() else { return operation.await };
        let (completion_guard, mut completed) = oneshot::channel::<()>();
        let operation = async move {
            let _completion_guard = completion_guard;
            operation.await
        };
        let renewal = async {
            while tokio::time::timeout(lease / 3, &mut completed).await.is_err() {
                self.source.extend().await?;
            }
            Ok(())
        };
        Ok(tokio::try_join!(operation, renewal)?.0)
    }
}
