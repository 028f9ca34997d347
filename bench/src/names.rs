//! The names of the topics and the consumer group.

use std::sync::LazyLock;

/// The benchmark may delete any topic or key whose name contains this.
pub const NAME_MARKER: &str = "bench-";

// The frameworks' attributes accept only literals, so these names are repeated there.
pub const ORDERS: &str = "bench-orders";
pub const RECEIPTS: &str = "bench-receipts";
pub const DEBITS: &str = "bench-debits";
pub const CREDITS: &str = "bench-credits";

/// The consumer group and the transactional id. It is unique per process, so that a run inherits no offsets and does
/// not wait for a dead member's session to expire.
pub fn get_group_name() -> &'static str {
    static GROUP: LazyLock<String> = LazyLock::new(|| format!("{NAME_MARKER}{}", std::process::id()));
    &GROUP
}
