//! Builds batches of test messages, and summarizes their send results.

use std::sync::Arc;

use consignor_transport::{Batch, Fate, Record, Records, TopicSpec};
use serde_json::Value;

/// Creates a batch in which each record goes to the address in its `topic` field.
pub fn create_batch<'a>(records: impl IntoIterator<Item = Record<'a>>) -> Batch {
    let mut buffer = Records::default();
    for record in records {
        buffer.push(&TopicSpec::new(record.topic.to_owned()), record);
    }
    into_batch(buffer)
}

/// Creates one unkeyed record per number `n`, with the payload `{"id":n}` and the message id `n`. It goes to
/// `addresses[n % addresses.len()]`.
pub fn create_numbered_batch(addresses: &[&str], numbers: impl IntoIterator<Item = u64>) -> Batch {
    create_padded_batch(addresses, numbers, |_| 0)
}

/// Like [`create_numbered_batch`], but pads the payload of number `n` with spaces to `get_size(n)` bytes.
pub fn create_padded_batch(
    addresses: &[&str],
    numbers: impl IntoIterator<Item = u64>,
    get_size: impl Fn(u64) -> usize,
) -> Batch {
    let mut buffer = Records::default();
    for number in numbers {
        let topic = TopicSpec::new(addresses[number as usize % addresses.len()].to_owned());
        let id = number.to_string();
        let mut payload = format!(r#"{{"id":{number}}}"#).into_bytes();
        // Without optimization, `repeat` is much faster than `resize`.
        payload.extend_from_slice(&b" ".repeat(get_size(number).saturating_sub(payload.len())));
        buffer.push(&topic, Record { id: id.as_bytes(), payload: Some(&payload), ..Record::default() });
    }
    into_batch(buffer)
}

/// Copies a batch of this module, and marks the copy as the runtime marks a handler's output.
pub fn mark_handler_output(batch: &Batch) -> Batch {
    let mut buffer = Records::default();
    batch.runs().for_each(|(_, records, rows)| buffer.extend(records, rows));
    buffer.mark_handler_output();
    into_batch(buffer)
}

/// Uses each topic's name as its address.
fn into_batch(records: Records) -> Batch {
    let addresses = records.topics().iter().map(|topic| Arc::from(&*topic.name)).collect();
    let rows = (0..records.len()).collect();
    Batch::new(Arc::new(records), rows, addresses)
}

/// Returns the number of a test message: the `id` field of a JSON object, or a bare JSON number.
#[track_caller]
pub fn parse_number(payload: &[u8]) -> u64 {
    // Unlike `from_slice`, this does not scan the padding, which can be megabytes.
    let first_value = serde_json::Deserializer::from_slice(payload).into_iter().next();
    let value: Value = first_value.and_then(Result::ok).expect("the payload should be JSON");
    value.get("id").unwrap_or(&value).as_u64().expect("the payload should be a number or have a numeric `id`")
}

/// The indices of a batch's records, grouped by send result.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ResultIndices {
    /// [`Fate::Confirmed`].
    pub confirmed: Vec<u64>,
    /// [`Fate::Refused`].
    pub refused: Vec<u64>,
    /// [`Fate::NotSent`].
    pub not_sent: Vec<u64>,
    /// [`Fate::InDoubt`].
    pub in_doubt: Vec<u64>,
}

impl ResultIndices {
    /// Groups the indices of `results`. They are `u64`, for comparison with message numbers.
    pub fn new(results: &[Fate]) -> Self {
        let mut indices = Self::default();
        for (index, result) in (0..).zip(results) {
            match result {
                Fate::Confirmed => indices.confirmed.push(index),
                Fate::Refused(_) => indices.refused.push(index),
                Fate::NotSent(_) => indices.not_sent.push(index),
                Fate::InDoubt(_) => indices.in_doubt.push(index),
            }
        }
        indices
    }
}
