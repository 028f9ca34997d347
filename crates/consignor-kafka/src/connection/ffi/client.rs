//! Helpers for any kind of librdkafka client.

use std::ffi::c_int;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::client::{Client, ClientContext};

use crate::error::LastError;
use crate::wire::pointer::copy_c_string;

/// Drains the main queue of a client that is not otherwise polled, and records its errors in `last_error`.
pub(crate) fn drain_error_events<C: ClientContext>(client: &Client<C>, last_error: &mut LastError) {
    // SAFETY: the client is alive. Each event is read before it is destroyed, and so is the queue handle.
    unsafe {
        let queue = c::rd_kafka_queue_get_main(client.native_ptr());
        while let Some(event) = c::rd_kafka_queue_poll(queue, 0).as_mut() {
            if c::rd_kafka_event_type(event) == c::RD_KAFKA_EVENT_ERROR {
                let code = c::rd_kafka_event_error(event).into();
                last_error.record(code, copy_c_string(c::rd_kafka_event_error_string(event)));
            }
            c::rd_kafka_event_destroy(event);
        }
        c::rd_kafka_queue_destroy(queue);
    }
}

/// Converts `timeout` to milliseconds, clamped because librdkafka sometimes stores microseconds in a C `int`.
pub(super) fn to_timeout_millis(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, 1_000_000) as c_int
}

/// Requests the broker list, and returns only the status code.
pub(super) fn request_broker_list<C: ClientContext>(
    client: &Client<C>,
    wait_millis: c_int,
) -> c::rd_kafka_resp_err_t {
    let mut metadata = std::ptr::null();
    // SAFETY: the client is alive, and the caller must destroy any returned metadata.
    unsafe {
        let code =
            c::rd_kafka_metadata(client.native_ptr(), 0, std::ptr::null_mut(), &mut metadata, wait_millis);
        if !metadata.is_null() {
            c::rd_kafka_metadata_destroy(metadata);
        }
        code
    }
}
