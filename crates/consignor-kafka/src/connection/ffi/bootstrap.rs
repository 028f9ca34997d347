//! Adds the bootstrap servers again to a client that has no brokers left.
//!
//! A fenced broker, for example after a long pause or a restart, omits itself from its metadata response. If the broker
//! list is then empty, librdkafka removes all brokers, reports no error, and never reconnects.

use std::ffi::CString;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::client::{Client, ClientContext};
use rdkafka::{ClientConfig, bindings as c};

use crate::connection::ffi::client::request_broker_list;
use crate::connection::threads::Deadline;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// librdkafka retains every list that is added, so after this many failed checks `SLOW_CHECK_INTERVAL` applies.
const MAX_FAST_CHECKS: u32 = 300;
const SLOW_CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct BootstrapServers {
    servers: CString,
    /// The time of the next check, and the number of consecutive checks that found no live broker.
    next_check: Mutex<(Deadline, u32)>,
}

impl BootstrapServers {
    pub(crate) fn new(config: &ClientConfig) -> Self {
        let servers = CString::new(config.get("bootstrap.servers").unwrap_or_default()).unwrap_or_default();
        Self { servers, next_check: Mutex::new((Deadline::after(CHECK_INTERVAL), 0)) }
    }

    /// Does not block, and is cheap enough to call at every poll.
    pub(crate) fn restore_if_disconnected<C: ClientContext>(&self, client: &Client<C>) {
        let (due, failure_count) = &mut *self.next_check.lock();
        if !due.is_expired() {
            return;
        }
        *failure_count = if has_live_broker(client) { 0 } else { failure_count.saturating_add(1) };
        *due = Deadline::after(if *failure_count < MAX_FAST_CHECKS {
            CHECK_INTERVAL
        } else {
            SLOW_CHECK_INTERVAL
        });
        if *failure_count > 0 {
            // SAFETY: the client is alive, and copies the text.
            unsafe { c::rd_kafka_brokers_add(client.native_ptr(), self.servers.as_ptr()) };
        }
    }
}

/// librdkafka reveals this only through a request. With a zero timeout, the request fails with `TRANSPORT` only if no
/// broker is connected.
fn has_live_broker<C: ClientContext>(client: &Client<C>) -> bool {
    request_broker_list(client, 0) != c::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR__TRANSPORT
}
