//! Slot marker types, and the topics that each slot may publish to.

use consignor_transport::TopicSpec;

use crate::topic::Topic;

/// The marker type of one of a handler's outputs. `#[derive(OutSlot)]` with `#[publishes(..)]` implements this trait,
/// and [`PublishedThrough`] for each listed topic.
pub trait OutSlot: 'static {
    /// The slot's name in logs and errors.
    const NAME: &'static str;
    /// Topics to declare at start-up. Any others are declared when they are first published to.
    const TOPICS: &'static [TopicSpec] = &[];
    /// [`Reads`](crate::Reads) or [`Names`](crate::Names): whether transforms may change a record's destination.
    type Destination: 'static;
}

/// Allows a topic to be published through the slot `M`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` may not be published through the slot `{M}`",
    label = "not listed in the slot",
    note = "add it to `#[publishes(..)]` on `{M}`, or write `impl PublishedThrough<{M}> for {Self} {{}}`"
)]
pub trait PublishedThrough<M> {}

/// The slot marker of a [`Publisher`](crate::Publisher)'s transactions, which allow every topic.
#[derive(Debug)]
pub enum AnyTopic {}

#[diagnostic::do_not_recommend]
impl<T: Topic> PublishedThrough<AnyTopic> for T {}
