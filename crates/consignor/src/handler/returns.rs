//! A handler's return types, and encoding its replies.

use std::fmt::Display;

use consignor_transport::{Error, TopicSpec};

use super::definition::Replying;
use super::handle::Input;
use crate::message::HandlerOutcome;
use crate::producer::Producer;
use crate::publish::{Hook, Metadata, RecordBuffer};
use crate::topic::Topic;

/// What a `#[subscriber]` function may return: `()`, a [`HandlerOutcome`], a `Vec` of them for a batch, its
/// reply, or a `Result` of these. An `Err` retries, unless it is itself a [`HandlerOutcome`].
#[diagnostic::on_unimplemented(
    message = "a handler cannot return `{Self}`",
    note = "return `()`, a `HandlerOutcome`, a reply that derives `Topic`, or a `Result` of these"
)]
pub trait Returns<In: ?Sized + Input> {
    /// The reply to publish.
    type Reply;

    /// Converts the value to the result of [`Handle::handle`](crate::Handle::handle).
    fn into_result(self, input: &In) -> Result<Self::Reply, In::Outcome>;
}

impl<In: ?Sized + Input> Returns<In> for () {
    type Reply = ();

    #[inline]
    fn into_result(self, _: &In) -> Result<(), In::Outcome> {
        Ok(())
    }
}

impl<In: ?Sized + Input> Returns<In> for HandlerOutcome {
    type Reply = ();

    #[inline]
    fn into_result(self, input: &In) -> Result<(), In::Outcome> {
        if self.is_ack() { Ok(()) } else { Err(input.repeat_outcome(self)) }
    }
}

impl<T: Send + Sync + 'static> Returns<[T]> for Vec<HandlerOutcome> {
    type Reply = ();

    fn into_result(self, _: &[T]) -> Result<(), Self> {
        Err(self)
    }
}

impl<In: ?Sized + Input, R: Returns<In>, E: HandlerError> Returns<In> for Result<R, E> {
    type Reply = R::Reply;

    #[inline]
    fn into_result(self, input: &In) -> Result<R::Reply, In::Outcome> {
        self.map_err(|error| input.repeat_outcome(error.into_outcome()))?.into_result(input)
    }
}

/// A handler's `Err`.
#[diagnostic::on_unimplemented(message = "a handler's error must implement `Display`, and `{Self}` does not")]
pub trait HandlerError {
    fn into_outcome(self) -> HandlerOutcome;
}

impl<E: Display> HandlerError for E {
    fn into_outcome(self) -> HandlerOutcome {
        self.into()
    }
}

impl HandlerError for HandlerOutcome {
    fn into_outcome(self) -> HandlerOutcome {
        self
    }
}

/// The buffer and the settings for encoding replies.
pub struct ReplyWriter<'a> {
    pub(crate) buffer: &'a mut RecordBuffer,
    pub(crate) metadata: &'a mut Metadata,
    pub(crate) hooks: &'a [Hook],
    pub(crate) producer: &'a Producer,
}

/// A handler's replies. `Mode` is [`Replying`], or `()` if it was not defined to reply.
#[diagnostic::on_unimplemented(
    message = "this handler returns `{Self}`, which does not match its definition",
    note = "declare the reply: `#[subscriber(.., reply)]`, or `subscriber(..).reply()`",
    note = "a reply is a type that derives `Topic`, or a `Vec` or an `Option` of one"
)]
pub trait Replies<Mode>: Send + 'static {
    const TOPIC: Option<TopicSpec>;

    fn write(&self, writer: &mut ReplyWriter<'_>) -> Result<(), Error>;
}

#[diagnostic::do_not_recommend]
impl Replies<()> for () {
    const TOPIC: Option<TopicSpec> = None;

    #[inline]
    fn write(&self, _: &mut ReplyWriter<'_>) -> Result<(), Error> {
        Ok(())
    }
}

macro_rules! impl_replies {
    ($($reply:ty => $as_slice:expr,)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Topic<Message = T> + Send + Sync> Replies<Replying> for $reply {
            const TOPIC: Option<TopicSpec> = Some(T::SPEC);

            #[inline]
            fn write(&self, writer: &mut ReplyWriter<'_>) -> Result<(), Error> {
                $as_slice(self).iter().try_for_each(|reply| {
                    writer.metadata.clear();
                    writer.buffer.push::<T>(reply, writer.metadata, writer.hooks, writer.producer)
                })
            }
        }

        #[diagnostic::do_not_recommend]
        impl<In: ?Sized + Input, T: Topic<Message = T>> Returns<In> for $reply {
            type Reply = Self;

            #[inline]
            fn into_result(self, _: &In) -> Result<Self, In::Outcome> {
                Ok(self)
            }
        }
    )*};
}

impl_replies! {
    T => std::slice::from_ref,
    Vec<T> => Vec::as_slice,
    Option<T> => Option::as_slice,
}
