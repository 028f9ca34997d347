//! The AMQP properties that correspond to headers.

use consignor_transport::HeaderBuf;
use lapin::BasicProperties;
use lapin::types::ShortString;

use super::fields::to_short_string;

/// Prefixes a property's name if the message also has a header of that name with a different value.
const CONFLICT_PREFIX: &str = "x-amqp-";
/// The server closes the channel on this `reply_to`, unless the channel consumes direct replies.
const DIRECT_REPLY_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";

type Getter = fn(&BasicProperties) -> &Option<ShortString>;
type Setter = fn(BasicProperties, ShortString) -> BasicProperties;

const PROPERTIES: [(&str, Getter, Setter); 5] = [
    ("content-type", BasicProperties::content_type, BasicProperties::with_content_type),
    ("content-encoding", BasicProperties::content_encoding, BasicProperties::with_content_encoding),
    ("correlation-id", BasicProperties::correlation_id, BasicProperties::with_correlation_id),
    ("reply-to", BasicProperties::reply_to, BasicProperties::with_reply_to),
    ("type", BasicProperties::kind, BasicProperties::with_type),
];

/// The index in [`PROPERTIES`] that a header of this name sets, and the precedence of that spelling.
fn find_property(header_name: &[u8]) -> Option<(usize, u8)> {
    let unprefixed = header_name.strip_prefix(CONFLICT_PREFIX.as_bytes());
    let name = unprefixed.unwrap_or(header_name);
    let hyphenated = || name.iter().map(|&byte| if byte == b'_' { b'-' } else { byte });
    let index = PROPERTIES
        .iter()
        .position(|(property, ..)| property.len() == name.len() && property.bytes().eq(hyphenated()))?;
    Some((index, if unprefixed.is_some() { 2 } else { u8::from(!name.contains(&b'_')) }))
}

/// The properties that a record's headers set, each with the precedence of its header.
#[derive(Default)]
pub(crate) struct StandardProperties([Option<(u8, ShortString)>; PROPERTIES.len()]);

impl StandardProperties {
    /// Skips a `value` that is not valid for a property. The header table still contains it.
    pub(crate) fn add_header(&mut self, name: &[u8], value: Option<&[u8]>) {
        if let Some((index, precedence)) = find_property(name)
            && self.0[index].as_ref().is_none_or(|(current, _)| *current < precedence)
            && let Some(value) = value.filter(|value| *value != DIRECT_REPLY_QUEUE).and_then(to_short_string)
        {
            self.0[index] = Some((precedence, value));
        }
    }

    /// The encoded size of the properties, in bytes.
    pub(crate) fn get_size(&self) -> usize {
        self.0.iter().flatten().map(|(_, value)| 1 + value.len()).sum()
    }

    pub(crate) fn apply_to(self, mut properties: BasicProperties) -> BasicProperties {
        for (value, (_, _, set_property)) in self.0.into_iter().zip(PROPERTIES) {
            if let Some((_, value)) = value {
                properties = set_property(properties, value);
            }
        }
        properties
    }
}

/// Adds a header for each property. If `is_from_consignor` is set, a property is skipped if `headers` contains the
/// header that set it.
pub(crate) fn push_standard_properties(
    properties: &BasicProperties,
    is_from_consignor: bool,
    headers: &mut HeaderBuf,
) {
    for (index, (name, get_property, _)) in PROPERTIES.into_iter().enumerate() {
        let Some(value) = get_property(properties).as_ref().map(|value| value.as_str().as_bytes()) else {
            continue;
        };
        let is_source = |(header_name, header_value): (&[u8], Option<&[u8]>)| {
            header_value == Some(value) && find_property(header_name).is_some_and(|(found, _)| found == index)
        };
        if !(is_from_consignor && headers.view().raw().any(is_source)) {
            push_property(name, value, headers);
        }
    }
}

/// Adds the header `name`, unless it has this `value` already. A header with another value keeps the name.
pub(crate) fn push_property(name: &str, value: &[u8], headers: &mut HeaderBuf) {
    let existing_header = headers.view().raw().find(|(found, _)| *found == name.as_bytes());
    match existing_header.map(|(_, existing_value)| existing_value == Some(value)) {
        None => headers.push(name.as_bytes(), Some(value)),
        Some(true) => {}
        Some(false) => push_property(&format!("{CONFLICT_PREFIX}{name}"), value, headers),
    }
}
