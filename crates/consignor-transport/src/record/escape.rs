//! A reversible text form for bytes that a broker's headers cannot carry.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

const ESCAPE_PREFIX: &str = "consignor-b64-";

/// Returns `bytes` unchanged if they are UTF-8 and `is_allowed` accepts them. Otherwise returns `consignor-b64-` and their
/// URL-safe base64 without padding, which is never empty and contains only ASCII letters, digits, `-` and `_`.
///
/// Text that starts with that prefix is always escaped, so [`unescape`] restores any input.
///
/// ```
/// # use consignor_transport::{escape, unescape};
/// let is_single_line = |text: &str| !text.contains('\n');
/// assert_eq!(escape(b"plain", is_single_line), "plain");
/// assert_eq!(escape(b"a\nb", is_single_line), "consignor-b64-YQpi");
/// assert_eq!(*unescape(b"consignor-b64-YQpi"), *b"a\nb");
/// assert_eq!(*unescape(b"consignor-b64-?"), *b"consignor-b64-?");
/// ```
#[inline]
pub fn escape(bytes: &[u8], is_allowed: impl FnOnce(&str) -> bool) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if !text.starts_with(ESCAPE_PREFIX) && is_allowed(text) => Cow::Borrowed(text),
        _ => Cow::Owned(format!("{ESCAPE_PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))),
    }
}

/// Reverses [`escape`]. Text that is not in the escaped form is returned unchanged.
#[inline]
pub fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    let decoded =
        text.strip_prefix(ESCAPE_PREFIX.as_bytes()).and_then(|code| URL_SAFE_NO_PAD.decode(code).ok());
    decoded.map_or(Cow::Borrowed(text), Cow::Owned)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_round_trip(
            bytes in prop_oneof![any::<Vec<u8>>(), "(consignor-b64-)?[ -~]{0,4}".prop_map(String::into_bytes)],
            is_allowed: bool,
        ) {
            let text = escape(&bytes, |_| is_allowed);
            prop_assert_eq!(&*unescape(text.as_bytes()), &bytes);
            let is_escaped = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            prop_assert!(is_escaped || (is_allowed && text.as_bytes() == bytes));
        }
    }
}
