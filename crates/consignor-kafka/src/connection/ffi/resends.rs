//! Detects the requests that librdkafka retries internally.
//!
//! librdkafka reports a record as `NOT_PERSISTED` after errors that can follow an append, for example when a leader
//! loses its leadership while it waits for its followers. A delivery report does not reveal such an earlier attempt,
//! but the interceptors do: a request ends, and none of its records is reported.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rdkafka::bindings::{self as c, rd_kafka_resp_err_t as Status};
use rdkafka::config::NativeClientConfig;

const INTERCEPTOR_NAME: &CStr = c"consignor";
const PRODUCE: i16 = 0;
/// `Produce`, `AddPartitionsToTxn`, `AddOffsetsToTxn`, `EndTxn` and `TxnOffsetCommit`.
const TRANSACTION_API_KEYS: [i16; 5] = [PRODUCE, 24, 25, 26, 28];

thread_local! {
    /// Whether the last produce request that ended on this thread of the client has had no report.
    static IS_UNREPORTED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(super) struct ResendDetector(Arc<RequestCounters>);

#[derive(Default)]
struct RequestCounters {
    unreported_request_count: AtomicUsize,
    has_unanswered_writes: AtomicBool,
}

impl ResendDetector {
    /// # Safety
    /// `self` must outlive the client that is created from `config`.
    pub(super) unsafe fn register_interceptors(&self, config: &NativeClientConfig) {
        let counters = Arc::as_ptr(&self.0).cast_mut().cast();
        // SAFETY: `config` is alive, and the caller guarantees that `counters` outlives the client.
        unsafe {
            c::rd_kafka_conf_interceptor_add_on_new(
                config.ptr(),
                INTERCEPTOR_NAME.as_ptr(),
                Some(on_new),
                counters,
            )
        };
    }

    /// An upper bound of the resend count. It is too high between the end of a request and its first delivery report.
    pub(super) fn count(&self) -> usize {
        self.0.unreported_request_count.load(Ordering::SeqCst)
    }

    pub(super) fn has_unanswered_writes(&self) -> bool {
        self.0.has_unanswered_writes.load(Ordering::SeqCst)
    }
}

unsafe extern "C" fn on_new(
    client: *mut c::rd_kafka_t,
    _: *const c::rd_kafka_conf_t,
    counters: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> Status {
    // SAFETY: the client is being created, which is when interceptors may be added.
    unsafe {
        c::rd_kafka_interceptor_add_on_response_received(
            client,
            INTERCEPTOR_NAME.as_ptr(),
            Some(on_request_end),
            counters,
        );
        c::rd_kafka_interceptor_add_on_acknowledgement(
            client,
            INTERCEPTOR_NAME.as_ptr(),
            Some(on_report),
            counters,
        )
    }
}

/// Also called for a request that fails without a response.
unsafe extern "C" fn on_request_end(
    _: *mut c::rd_kafka_t,
    _: c_int,
    _: *const c_char,
    _: i32,
    api_key: i16,
    _: i16,
    _: i32,
    _: usize,
    _: i64,
    status: Status,
    counters: *mut c_void,
) -> Status {
    // SAFETY: `counters` outlives the client.
    let counters = unsafe { &*counters.cast::<RequestCounters>() };
    // `status` is the transport status, and does not reflect an error code in the response.
    if status != Status::RD_KAFKA_RESP_ERR_NO_ERROR && TRANSACTION_API_KEYS.contains(&api_key) {
        counters.has_unanswered_writes.store(true, Ordering::SeqCst);
    }
    if api_key == PRODUCE {
        IS_UNREPORTED.set(true);
        counters.unreported_request_count.fetch_add(1, Ordering::SeqCst);
    }
    Status::RD_KAFKA_RESP_ERR_NO_ERROR
}

/// Called directly after `on_request_end`, on the same thread. A record that fails while queued has no broker id.
unsafe extern "C" fn on_report(
    _: *mut c::rd_kafka_t,
    message: *mut c::rd_kafka_message_t,
    counters: *mut c_void,
) -> Status {
    // SAFETY: the message lives through the callback, and `counters` outlives the client.
    unsafe {
        if IS_UNREPORTED.get() && c::rd_kafka_message_broker_id(message) >= 0 {
            IS_UNREPORTED.set(false);
            (*counters.cast::<RequestCounters>()).unreported_request_count.fetch_sub(1, Ordering::SeqCst);
        }
    }
    Status::RD_KAFKA_RESP_ERR_NO_ERROR
}
