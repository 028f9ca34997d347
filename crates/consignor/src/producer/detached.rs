//! Sends that continue after their caller has dropped the future, and the limit on their memory.

use std::sync::{Arc, OnceLock};
use std::task::Poll;

use consignor_transport::Error;
use tokio::sync::watch;

use crate::time::poll_once;

/// New batches wait while the batches of dropped futures use at least this much memory.
const MAX_DETACHED_BYTES: usize = 64 << 20;
/// The memory of a send in addition to its records, so that the number of small batches is limited too.
const SEND_OVERHEAD_BYTES: usize = 16 << 10;

/// The total size of the batches that are in flight although their futures were dropped. An awaited batch is not
/// counted, because the concurrency of its caller bounds it.
#[derive(Default)]
pub(super) struct DetachedSends {
    total_bytes: watch::Sender<usize>,
}

impl DetachedSends {
    pub(super) fn has_capacity(&self) -> bool {
        *self.total_bytes.borrow() < MAX_DETACHED_BYTES
    }

    pub(super) async fn wait_for_capacity(&self) {
        _ = self.total_bytes.subscribe().wait_for(|total_bytes| *total_bytes < MAX_DETACHED_BYTES).await;
    }

    /// Runs `send` to completion. If the returned future is dropped, `byte_count` counts toward the limit until then.
    pub(super) fn run_send<T: Send + 'static>(
        &self,
        byte_count: usize,
        send: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>> {
        let reservation =
            Arc::new(Reservation { total_bytes: self.total_bytes.clone(), reserved_bytes: OnceLock::new() });
        let guard =
            CallerGuard { reservation: reservation.clone(), byte_count: byte_count + SEND_OVERHEAD_BYTES };
        async move {
            let _guard = guard;
            run_to_completion(async move {
                let _reservation = reservation;
                send.await
            })
            .await
        }
    }
}

/// Shared by a send and its caller. When both have dropped it, `reserved_bytes` is subtracted from `total_bytes`.
struct Reservation {
    total_bytes: watch::Sender<usize>,
    reserved_bytes: OnceLock<usize>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(reserved_bytes) = self.reserved_bytes.get() {
            self.total_bytes.send_modify(|total_bytes| *total_bytes -= reserved_bytes);
        }
    }
}

/// Reserves `byte_count` if the caller is dropped while the send is still running.
struct CallerGuard {
    reservation: Arc<Reservation>,
    byte_count: usize,
}

impl Drop for CallerGuard {
    fn drop(&mut self) {
        let Self { reservation, byte_count } = self;
        if Arc::strong_count(reservation) > 1 && reservation.reserved_bytes.set(*byte_count).is_ok() {
            reservation.total_bytes.send_modify(|total_bytes| *total_bytes += *byte_count);
        }
    }
}

/// Runs `future` to completion even if the caller is dropped. It spawns a task only if the first poll is pending.
pub(super) async fn run_to_completion<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    let mut future = Box::pin(future);
    match poll_once(future.as_mut()).await {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => tokio::spawn(future).await.map_err(|_| create_task_ended_error()),
    }
}

pub(super) fn create_task_ended_error() -> Error {
    Error::connection("the sending task panicked or was cancelled before the broker responded").in_doubt(true)
}
