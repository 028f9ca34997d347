//! Bounds the memory of concurrent polls, whose responses can have up to 10 MiB each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use aws_sdk_sqs::config::interceptors::BeforeDeserializationInterceptorContextRef;
use aws_sdk_sqs::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_sqs::error::BoxError;
use parking_lot::Mutex;

use crate::consumer::unacked::UnackedMessages;
use crate::wire::decode::get_message_size;

/// With this many bytes buffered, a large response is discarded unread. Its messages are redelivered when their lease
/// expires.
const MAX_BUFFERED_BYTES: usize = 8 << 20;
const LARGE_RESPONSE_BYTES: usize = 256 << 10;

/// Reserves the size of one response, from the arrival of its headers until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct SizeGuard(Arc<Reservation>);

struct Reservation {
    unacked: Arc<Mutex<UnackedMessages>>,
    response_bytes: AtomicUsize,
    is_discarded: AtomicBool,
}

impl SizeGuard {
    pub(crate) fn new(unacked: Arc<Mutex<UnackedMessages>>) -> Self {
        Self(Arc::new(Reservation {
            unacked,
            response_bytes: AtomicUsize::new(0),
            is_discarded: AtomicBool::new(false),
        }))
    }

    /// The size of the response, if it was discarded.
    pub(crate) fn get_discarded_bytes(&self) -> Option<usize> {
        self.0.is_discarded.load(Ordering::Relaxed).then(|| self.0.response_bytes.load(Ordering::Relaxed))
    }
}

impl Intercept for SizeGuard {
    fn name(&self) -> &'static str {
        "SizeGuard"
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let length =
            context.response().headers().get("content-length").and_then(|length| length.parse::<u32>().ok());
        let Some(bytes) = length.map(|bytes| bytes as usize).filter(|bytes| *bytes > LARGE_RESPONSE_BYTES)
        else {
            return Ok(());
        };
        let mut unacked = self.0.unacked.lock();
        self.0.response_bytes.store(bytes, Ordering::Relaxed);
        let prefetched_bytes: usize =
            unacked.prefetched.iter().map(|(_, message)| get_message_size(message)).sum();
        if unacked.reserved_bytes + prefetched_bytes >= MAX_BUFFERED_BYTES {
            self.0.is_discarded.store(true, Ordering::Relaxed);
            return Err("the subscription's receive buffer is full".into());
        }
        unacked.reserved_bytes += bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let bytes = *self.response_bytes.get_mut();
        if bytes > 0 && !*self.is_discarded.get_mut() {
            // A reset may have cleared the count.
            let mut unacked = self.unacked.lock();
            unacked.reserved_bytes = unacked.reserved_bytes.saturating_sub(bytes);
        }
    }
}

impl std::fmt::Debug for SizeGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
