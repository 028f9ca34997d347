//! Diagnoses a failed verification of a broker's certificate, whose cause librdkafka's error omits.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::time::Duration;

use rdkafka::client::{Client, ClientContext};
use rdkafka::types::RDKafkaType;
use rdkafka::{ClientConfig, bindings as c};

use crate::connection::threads::Deadline;

/// OpenSSL's code for the first verification error.
#[derive(Default)]
struct VerifyError(OnceLock<c_int>);

impl ClientContext for VerifyError {}

/// Blocks for another TLS handshake, and returns why verification fails. The handshake is always aborted, so that no
/// credentials are sent.
pub(crate) fn diagnose_certificate(config: &ClientConfig, deadline: Deadline) -> Option<&'static str> {
    let native = config.create_native_config().ok()?;
    // SAFETY: the configuration is alive, and `Client::new` makes the context the callback's opaque.
    unsafe { c::rd_kafka_conf_set_ssl_cert_verify_cb(native.ptr(), Some(on_certificate)) };
    let client = Client::new(config, native, RDKafkaType::RD_KAFKA_PRODUCER, VerifyError::default()).ok()?;
    while client.context().0.get().is_none() && !deadline.is_expired() {
        _ = client.fetch_metadata(None, Duration::from_millis(50));
    }
    // The `X509_V_ERR_` codes.
    match client.context().0.get()? {
        2 | 7 | 18..=21 => Some("no trusted CA has signed the broker's certificate; see `Tls::ca_file`"),
        9 | 10 => Some("the broker's certificate has expired, or is not valid yet"),
        62 | 64 => Some("the broker's certificate is not valid for its host name"),
        _ => None,
    }
}

/// Called for each verification error and each valid certificate of the chain, ending with the broker's at depth 0.
unsafe extern "C" fn on_certificate(
    _: *mut c::rd_kafka_t,
    _: *const c_char,
    _: i32,
    code: *mut c_int,
    depth: c_int,
    _: *const c_char,
    _: usize,
    _: *mut c_char,
    _: usize,
    opaque: *mut c_void,
) -> c_int {
    // SAFETY: the code lives through the callback, and the context outlives its client.
    let (verify_error, code) = unsafe { (&*opaque.cast::<VerifyError>(), *code) };
    if code != 0 {
        _ = verify_error.0.set(code);
    }
    c_int::from(code == 0 && depth > 0)
}
