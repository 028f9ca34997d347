//! The names and ARNs of topics and queues, and the annotations of queues.

use consignor_transport::legal_name;

pub(super) const FIFO_SUFFIX: &str = ".fifo";
/// The name prefix of the temporary queue of a `TailCursor`.
pub(super) const TAIL_PREFIX: &str = "consignor-tail-";
pub(super) const TAIL_ANNOTATION: &str = "tail";
/// The annotation of a holding queue, whose group is stored in a claim.
pub(super) const HOLDING_ANNOTATION: &str = "first";
/// The annotation of a queue with one group's copy of the holding queue's messages.
pub(super) const BACKLOG_ANNOTATION: &str = "backlog";
/// The annotation of a group's queue that a publisher has recreated, if the group cannot be parsed from its name.
pub(super) const RESTORED_ANNOTATION: &str = "restored";
/// The maximum length of a queue name without its `-HASH.fifo` suffix.
pub(super) const MAX_PREFIX_LEN: usize = 58;

/// Whether a topic's or a queue's name, ARN or URL is that of a FIFO one.
pub(crate) fn is_fifo(name: &str) -> bool {
    name.ends_with(FIFO_SUFFIX)
}

pub(super) fn sanitize_name(name: &str, max_len: usize) -> String {
    legal_name(name, max_len - FIFO_SUFFIX.len(), |c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

/// A topic's ARN, and the names that follow from it.
#[derive(Clone, Copy)]
pub(super) struct TopicArn<'a>(pub(super) &'a str);

impl TopicArn<'_> {
    pub(super) fn get_base_name(&self) -> &str {
        let name = self.0.rsplit(':').next().unwrap_or_default();
        name.strip_suffix(FIFO_SUFFIX).unwrap_or(name)
    }

    pub(super) fn get_suffix(&self) -> &str {
        if is_fifo(self.0) { FIFO_SUFFIX } else { "" }
    }

    // Topic and group names contain no control characters, so these separators prevent collisions.
    pub(super) fn get_group_queue_name(&self, group: &str) -> String {
        sanitize_name(&format!("{}\x1f{group}", self.get_base_name()), 80) + self.get_suffix()
    }

    pub(super) fn get_holding_queue_name(&self) -> String {
        sanitize_name(&format!("{}\x1efirst", self.get_base_name()), 80) + self.get_suffix()
    }

    pub(super) fn get_backlog_queue_name(&self, group: &str) -> String {
        sanitize_name(&format!("{}\x1ebacklog\x1f{group}", self.get_base_name()), 80) + self.get_suffix()
    }

    /// Returns the common name prefix of the topic's queues.
    pub(super) fn get_queue_prefix(&self) -> String {
        self.get_base_name().chars().chain(['-']).take(MAX_PREFIX_LEN).collect()
    }

    /// Whether `name` has the form that Consignor gives to this topic's queues.
    pub(super) fn is_own_queue(&self, name: &str) -> bool {
        let hash = name.strip_suffix(self.get_suffix()).and_then(|name| name.rsplit('-').next());
        name.starts_with(&self.get_queue_prefix())
            && hash.is_some_and(|hash| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
    }

    /// The group that has the queue `name`, if the name contains it unchanged.
    pub(super) fn parse_group<'n>(&self, name: &'n str) -> Option<&'n str> {
        let (group, _hash) = name.strip_prefix(&self.get_queue_prefix())?.rsplit_once('-')?;
        (self.get_group_queue_name(group) == name).then_some(group)
    }

    pub(super) fn get_owner_claim_name(&self) -> String {
        sanitize_name(&format!("{}\x1eowner{}", self.get_base_name(), self.get_suffix()), 80)
    }

    /// The ARN of a queue in the topic's account and region.
    pub(super) fn get_queue_arn(&self, name: &str) -> String {
        let (prefix, _) = self.0.rsplit_once(':').unwrap_or_default();
        format!("{}:{name}", prefix.replacen(":sns:", ":sqs:", 1))
    }
}

pub(super) fn get_kind_claim_name(base_name: &str) -> String {
    sanitize_name(&format!("{base_name}\x1ekind"), 80)
}
