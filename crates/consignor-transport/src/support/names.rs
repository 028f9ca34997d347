//! Sanitizing user-defined names for a broker.

use xxhash_rust::xxh3::xxh3_64;

/// The length of `-` and a 64-bit hash in hexadecimal.
const HASH_SUFFIX_LEN: usize = 17;

/// Sanitizes `name` for a broker. A name of at most `max_len` bytes whose characters are all `allowed` is returned
/// unchanged. Any other becomes a sanitized prefix, `-` and a hash of `name`, so that distinct names stay distinct.
///
/// `allowed` must accept ASCII letters, digits and `-`, and `max_len` must be over 17 bytes.
///
/// ```
/// # use consignor_transport::legal_name;
/// let sanitize = |name| legal_name(name, 80, |c| c.is_ascii_alphanumeric() || c == '-');
/// assert_eq!(sanitize("orders-eu"), "orders-eu");
/// assert!(sanitize("orders eu").starts_with("orders-eu-"));
/// assert_ne!(sanitize("orders eu"), sanitize("orders/eu"));
/// assert_eq!(sanitize(&"x".repeat(500)).len(), 80);
/// ```
#[doc(alias = "sanitize_name")]
pub fn legal_name(name: &str, max_len: usize, allowed: impl Fn(char) -> bool) -> String {
    if name.len() <= max_len && name.chars().all(&allowed) {
        return name.to_owned();
    }
    let sanitized = name.chars().map(|c| if c.is_ascii() && allowed(c) { c } else { '-' });
    let sanitized_prefix: String = sanitized.take(max_len.saturating_sub(HASH_SUFFIX_LEN)).collect();
    format!("{sanitized_prefix}-{:016x}", xxh3_64(name.as_bytes()))
}
