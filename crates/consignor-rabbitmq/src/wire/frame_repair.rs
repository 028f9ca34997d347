//! Rewriting frames that the server relays and the client cannot parse.
//!
//! The client closes the connection on a short string that is not UTF-8, and on tables that are nested too deeply. Such
//! values are moved into byte arrays under two synthetic headers, which [`super::decode`] converts back to ordinary
//! headers.

use lapin::types::MAX_FIELD_NESTING;

use super::fields::{EXTRA_HEADERS, EXTRA_PROPERTIES, MESSAGE_ID_PROPERTY, ROUTING_KEY_HEADER};

/// The class, the weight and the body size, which precede the property flags.
const CONTENT_PREFIX_SIZE: usize = 12;
const HEADERS_FLAG: u16 = 1 << 13;

#[derive(Clone, Copy)]
enum Property {
    /// A short string, and the name of the header that gets its bytes.
    Text(&'static str),
    Headers,
    /// A number of this many bytes.
    Number(usize),
}

/// In the order of their flags, from the highest bit down.
const PROPERTIES: [Property; 14] = [
    Property::Text("content-type"),
    Property::Text("content-encoding"),
    Property::Headers,
    Property::Number(1),
    Property::Number(1),
    Property::Text("correlation-id"),
    Property::Text("reply-to"),
    Property::Text("expiration"),
    Property::Text(MESSAGE_ID_PROPERTY),
    Property::Number(8),
    Property::Text("type"),
    Property::Text("user-id"),
    Property::Text("app-id"),
    Property::Text("cluster-id"),
];

/// A replacement for the payload of a `basic.deliver` frame.
pub(crate) struct RepairedDeliver {
    pub(crate) payload: Vec<u8>,
    /// The routing key, if it was removed. It belongs in the content header that follows.
    pub(crate) routing_key: Option<Vec<u8>>,
}

/// `None` if the client can parse `payload`.
pub(crate) fn repair_deliver(payload: &[u8]) -> Option<RepairedDeliver> {
    let mut rest = payload.get(4..)?;
    let _consumer_tag = read_short_bytes(&mut rest)?;
    let _delivery_tag_and_flag = rest.split_off(..9)?;
    let prefix = &payload[..payload.len() - rest.len()];
    let exchange = read_short_bytes(&mut rest)?;
    let routing_key = read_short_bytes(&mut rest)?;
    if is_utf8(exchange) && is_utf8(routing_key) {
        return None;
    }
    let mut payload = prefix.to_vec();
    write_short_bytes(&mut payload, if is_utf8(exchange) { exchange } else { b"?" });
    write_short_bytes(&mut payload, if is_utf8(routing_key) { routing_key } else { b"" });
    Some(RepairedDeliver { payload, routing_key: (!is_utf8(routing_key)).then(|| routing_key.to_vec()) })
}

/// A replacement for the payload of a content header frame, or `None` if it needs none.
pub(crate) fn repair_content_header(payload: &[u8], routing_key: Option<&[u8]>) -> Option<Vec<u8>> {
    let (prefix, properties) = payload.split_at_checked(CONTENT_PREFIX_SIZE)?;
    let mut is_parsable = routing_key.is_none();
    let is_well_formed = visit_properties(properties, |_, property, value| {
        is_parsable &= match property {
            Property::Text(_) => is_utf8(value),
            Property::Headers => is_parsable_table(value, 1),
            Property::Number(_) => true,
        };
    })
    .is_some();
    if is_parsable && is_well_formed {
        return None;
    }

    let mut rewriter = Rewriter::default();
    if let Some(routing_key) = routing_key {
        rewriter.add_extra_property(ROUTING_KEY_HEADER, routing_key);
    }
    if is_well_formed {
        visit_properties(properties, |flag, property, value| rewriter.add_property(flag, property, value));
    } else {
        rewriter.add_extra_property("x-amqp-properties", properties);
    }
    Some(rewriter.into_payload(prefix))
}

#[derive(Default)]
struct Rewriter {
    flags: u16,
    /// The encoded properties before and after the header table.
    leading_properties: Vec<u8>,
    trailing_properties: Vec<u8>,
    table: Vec<u8>,
    extra_headers: Vec<u8>,
    extra_properties: Vec<u8>,
}

impl Rewriter {
    fn add_property(&mut self, flag: u16, property: Property, value: &[u8]) {
        let output =
            if flag > HEADERS_FLAG { &mut self.leading_properties } else { &mut self.trailing_properties };
        match property {
            Property::Text(name) if !is_utf8(value) => return self.add_extra_property(name, value),
            Property::Text(_) => write_short_bytes(output, value),
            Property::Number(_) => output.extend(value),
            Property::Headers => self.add_headers(value),
        }
        self.flags |= flag;
    }

    fn add_headers(&mut self, mut table: &[u8]) {
        while !table.is_empty() {
            let entries = table;
            let Some((name, value)) = read_entry(&mut table) else {
                return self.add_extra_property("x-amqp-headers", entries);
            };
            let is_synthetic = [EXTRA_HEADERS, EXTRA_PROPERTIES].map(str::as_bytes).contains(&name);
            let (output, depth) = if is_utf8(name) && !is_synthetic {
                write_short_bytes(&mut self.table, name);
                (&mut self.table, 1)
            } else {
                write_long_value(&mut self.extra_headers, b'x', name);
                (&mut self.extra_headers, 2)
            };
            if is_parsable_value(value, depth) {
                output.extend(value)
            } else {
                write_long_value(output, b'x', value)
            }
        }
    }

    fn add_extra_property(&mut self, name: &str, value: &[u8]) {
        write_short_bytes(&mut self.extra_properties, name.as_bytes());
        write_long_value(&mut self.extra_properties, b'x', value);
    }

    fn into_payload(mut self, prefix: &[u8]) -> Vec<u8> {
        for (name, type_id, content) in
            [(EXTRA_HEADERS, b'A', self.extra_headers), (EXTRA_PROPERTIES, b'F', self.extra_properties)]
        {
            if !content.is_empty() {
                write_short_bytes(&mut self.table, name.as_bytes());
                write_long_value(&mut self.table, type_id, &content);
            }
        }
        let flags = (self.flags | HEADERS_FLAG).to_be_bytes();
        let table_size = (self.table.len() as u32).to_be_bytes();
        [prefix, &flags, &self.leading_properties, &table_size, &self.table, &self.trailing_properties]
            .concat()
    }
}

/// Calls `visit` with the flag, the type and the content of each property. `None` if `input` is malformed.
fn visit_properties(mut input: &[u8], mut visit: impl FnMut(u16, Property, &[u8])) -> Option<()> {
    let flags = u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?);
    for (index, property) in PROPERTIES.into_iter().enumerate() {
        let flag = 1 << (15 - index);
        if flags & flag != 0 {
            let value = match property {
                Property::Text(_) => read_short_bytes(&mut input),
                Property::Headers => read_long_bytes(&mut input),
                Property::Number(size) => input.split_off(..size),
            };
            visit(flag, property, value?);
        }
    }
    (input.is_empty() && flags & 0b11 == 0).then_some(())
}

/// `depth` is the number of containers around each value.
fn is_parsable_table(mut table: &[u8], depth: usize) -> bool {
    while !table.is_empty() {
        if !read_entry(&mut table)
            .is_some_and(|(name, value)| is_utf8(name) && is_parsable_value(value, depth))
        {
            return false;
        }
    }
    true
}

fn is_parsable_value(value: &[u8], depth: usize) -> bool {
    match value {
        [b'A' | b'F', ..] if depth >= MAX_FIELD_NESTING => false,
        [b'F', _, _, _, _, table @ ..] => is_parsable_table(table, depth + 1),
        [b'A', _, _, _, _, items @ ..] => {
            let mut items = items;
            while !items.is_empty() {
                if !read_value(&mut items).is_some_and(|item| is_parsable_value(item, depth + 1)) {
                    return false;
                }
            }
            true
        }
        _ => true,
    }
}

fn is_utf8(bytes: &[u8]) -> bool {
    bytes.is_ascii() || str::from_utf8(bytes).is_ok()
}

fn read_entry<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    Some((read_short_bytes(table)?, read_value(table)?))
}

/// Returns a field value in its encoded form, type id included.
fn read_value<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (type_id, mut content) = input.split_first()?;
    let size = match type_id {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'U' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'L' | b'l' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => 4 + read_long_bytes(&mut content)?.len(),
        _ => return None,
    };
    input.split_off(..1 + size)
}

fn read_short_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = *input.split_off_first()?;
    input.split_off(..usize::from(size))
}

fn read_long_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_be_bytes(input.split_off(..4)?.try_into().ok()?);
    input.split_off(..size as usize)
}

fn write_short_bytes(output: &mut Vec<u8>, bytes: &[u8]) {
    output.push(bytes.len() as u8);
    output.extend(bytes);
}

fn write_long_value(output: &mut Vec<u8>, type_id: u8, content: &[u8]) {
    output.push(type_id);
    output.extend((content.len() as u32).to_be_bytes());
    output.extend(content);
}

#[cfg(test)]
mod tests {
    use lapin::protocol::basic::parse_properties;

    use super::*;

    /// A content header whose one header has `depth` nested arrays, beside two text properties.
    fn create_content_header(depth: usize) -> Vec<u8> {
        let mut value = b"F\0\0\0\x04\x01at\x01".to_vec();
        for _ in 0..depth {
            let content = std::mem::take(&mut value);
            write_long_value(&mut value, b'A', &content);
        }
        let table_size = (2 + value.len() as u32).to_be_bytes();
        [&[0; CONTENT_PREFIX_SIZE][..], b"\xa4\0\x04json", &table_size, b"\x01h", &value, b"\x02id"].concat()
    }

    fn can_client_parse(payload: &[u8]) -> bool {
        parse_properties(&payload[CONTENT_PREFIX_SIZE..]).is_ok_and(|(rest, _)| rest.is_empty())
    }

    #[test]
    fn only_nesting_that_the_client_rejects_is_repaired() {
        for depth in [0, 61, 62, 63, 64, 1000] {
            let payload = create_content_header(depth);
            let repaired = repair_content_header(&payload, None);
            assert_eq!(repaired.is_none(), can_client_parse(&payload), "depth {depth}");
            assert!(can_client_parse(&repaired.unwrap_or(payload)), "depth {depth}");
        }
    }

    #[test]
    fn the_client_parses_every_corrupted_or_truncated_header_after_repair() {
        let original = create_content_header(2);
        for index in CONTENT_PREFIX_SIZE..original.len() {
            let corrupt = |byte| [&original[..index], &[byte], &original[index + 1..]].concat();
            for payload in (0..=u8::MAX).map(corrupt).chain([original[..index].to_vec()]) {
                let repaired = repair_content_header(&payload, None);
                assert!(can_client_parse(repaired.as_ref().unwrap_or(&payload)), "{payload:?}");
            }
        }
    }
}
