//! Validating and truncating text that comes from users.

use consignor_transport::Error;

/// The maximum length of a topic's or a group's name.
const MAX_NAME_BYTES: usize = 200;

/// Validates the name of a topic or a group. `kind` is the word for it in the error.
pub(crate) fn check_name(kind: &str, name: &str) -> Result<(), Error> {
    let cause = match name {
        "" => "is empty",
        _ if name.len() > MAX_NAME_BYTES => "is too long",
        _ if name.bytes().any(|byte| byte.is_ascii_control()) => "has a control character",
        _ => return Ok(()),
    };
    Err(Error::invalid(format!(
        "the {kind} name {:?} {cause}; use 1 to {MAX_NAME_BYTES} bytes of text without control characters",
        truncate_text(name, 60)
    )))
}

/// Returns the longest prefix of `text` that has at most `max_bytes`.
pub(crate) fn truncate_text(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}
