//! A message body that also contains a dead-lettered message's metadata, for metadata that exceeds the single content
//! header frame.
//!
//! The payload comes first. The id, the key, an empty marker for a present payload, and each header's name and value
//! follow, each as a big-endian 32-bit length and that many bytes.

use consignor_transport::{HeaderBuf, Record};

/// The length of an absent field.
const ABSENT: u32 = u32::MAX;

/// Whether `record` is a dead-lettered or redriven message. Both add headers to metadata that may already fill a frame,
/// and must not be rejected.
pub(crate) fn is_envelope_allowed(record: Record<'_>) -> bool {
    ["x-dead-letter-reason", "x-redrive-group"].iter().any(|name| record.headers.get(name).is_some())
}

pub(crate) fn encode_envelope(record: Record<'_>) -> Vec<u8> {
    let mut body = record.payload.unwrap_or_default().to_vec();
    let headers = record.headers.raw().flat_map(|(name, value)| [Some(name), value]);
    for field in [Some(record.id), record.key, record.payload.map(|_| &[][..])].into_iter().chain(headers) {
        body.extend(field.map_or(ABSENT, |field| field.len() as u32).to_be_bytes());
        body.extend(field.unwrap_or_default());
    }
    body
}

pub(crate) struct Envelope<'a> {
    id: &'a [u8],
    key: Option<&'a [u8]>,
    payload: Option<&'a [u8]>,
    headers: HeaderBuf,
}

impl Envelope<'_> {
    pub(crate) fn as_record(&self) -> Record<'_> {
        Record { topic: "", id: self.id, key: self.key, headers: self.headers.view(), payload: self.payload }
    }
}

/// `None` if `body` is not an envelope.
pub(crate) fn decode_envelope(body: &[u8], payload_size: i64) -> Option<Envelope<'_>> {
    let (payload, mut rest) = body.split_at_checked(payload_size.try_into().ok()?)?;
    let id = read_field(&mut rest)??;
    let key = read_field(&mut rest)?;
    let payload = read_field(&mut rest)?.map(|_| payload);
    let mut headers = HeaderBuf::default();
    while !rest.is_empty() {
        headers.push(read_field(&mut rest)??, read_field(&mut rest)?);
    }
    Some(Envelope { id, key, payload, headers })
}

/// The outer `None` is truncated input, and the inner one an absent field.
fn read_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match u32::from_be_bytes(input.split_off(..4)?.try_into().ok()?) {
        ABSENT => Some(None),
        length => input.split_off(..length as usize).map(Some),
    }
}
