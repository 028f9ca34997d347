//! The metadata of one handler call.

use crate::message::MessageInfo;
use crate::publish::record_transient_error;

/// The metadata of one handler call: its topic, its group, and the id, key and headers of each message.
#[derive(Debug)]
pub struct Context<'a> {
    topic: &'a str,
    group: &'a str,
    messages: &'a [MessageInfo],
}

impl<'a> Context<'a> {
    /// Creates a context, for calling a handler from a unit test.
    ///
    /// ```
    /// # use consignor::{Context, MessageInfo, Record};
    /// let messages = [MessageInfo::from(Record { id: b"order-7", ..Record::default() })];
    /// let context = Context::new("orders", "shop", &messages);
    /// assert_eq!(context.messages()[0].id(), "order-7");
    /// ```
    #[inline]
    pub fn new(topic: &'a str, group: &'a str, messages: &'a [MessageInfo]) -> Self {
        Self { topic, group, messages }
    }

    /// The name of the topic that the messages come from.
    pub fn topic(&self) -> &'a str {
        self.topic
    }

    /// The consumer group.
    pub fn group(&self) -> &'a str {
        self.group
    }

    /// One entry for each message of the input, in the same order.
    pub fn messages(&self) -> &'a [MessageInfo] {
        self.messages
    }

    /// Marks a failure of this call as transient, so that it does not count toward the maximum attempts. A retryable
    /// broker error does this automatically. It has no effect from another task.
    #[doc(alias = "mark_transient", alias = "transient_error")]
    pub fn spare_attempt(&self) {
        record_transient_error(true);
    }
}
