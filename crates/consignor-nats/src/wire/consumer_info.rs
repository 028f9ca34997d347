//! A consumer's configuration and state in a `CONSUMER.INFO` response.

use consignor_transport::Lag;
use serde_json::Value;

use super::json::parse_u64;

/// The metadata keys for a consumer's topic and group, which cannot be recovered from its sanitized name.
pub(crate) const TOPIC_KEY: &str = "consignor.topic";
pub(crate) const GROUP_KEY: &str = "consignor.group";

/// A consumer's position and counters.
#[derive(Clone, Copy)]
pub(crate) struct ConsumerProgress {
    /// The stream sequence up to which every message is acked, or precedes the consumer's start position.
    pub(crate) ack_floor: u64,
    /// The highest stream sequence that was delivered.
    pub(crate) delivered_sequence: u64,
    /// The number of deliveries, including redeliveries.
    pub(crate) delivery_count: u64,
    pub(crate) unacked_count: usize,
    pub(crate) undelivered_count: u64,
}

impl ConsumerProgress {
    pub(crate) fn parse(info: &Value) -> Self {
        let delivered_sequence = parse_u64(&info["delivered"]["stream_seq"]);
        let delivery_count = parse_u64(&info["delivered"]["consumer_seq"]);
        Self {
            ack_floor: if delivery_count == 0 {
                delivered_sequence
            } else {
                parse_u64(&info["ack_floor"]["stream_seq"])
            },
            delivered_sequence,
            delivery_count,
            unacked_count: parse_u64(&info["num_ack_pending"]) as usize,
            undelivered_count: parse_u64(&info["num_pending"]),
        }
    }

    pub(crate) fn get_backlog(&self) -> u64 {
        self.undelivered_count.saturating_add(self.unacked_count as u64)
    }

    pub(crate) fn to_lag(self) -> Lag {
        Lag::new(Some(self.get_backlog()), Some(self.unacked_count as u64))
    }
}

/// Returns the subject filter in a consumer's `config`: `>` if it has no filter, and `None` if it has several.
pub(crate) fn get_single_filter(config: &Value) -> Option<&str> {
    match config["filter_subjects"].as_array().map(Vec::as_slice) {
        Some([filter]) => filter.as_str(),
        Some([_, ..]) => None,
        _ => config["filter_subject"].as_str().filter(|filter| !filter.is_empty()).or(Some(">")),
    }
}
