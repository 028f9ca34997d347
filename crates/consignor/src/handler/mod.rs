//! Handlers: their inputs, their results, their settings and middleware.

mod call;
mod context;
mod definition;
mod handle;
mod middleware;
mod returns;

pub use self::call::{DefineSubscriber, HandlerCall};
pub use self::context::Context;
pub(crate) use self::definition::{Decoder, FromState, Settings};
pub use self::definition::{Definition, Inlet, Replying, State, Subscriber, subscriber};
pub use self::handle::{Handle, Input};
pub(crate) use self::middleware::BoxedMiddleware;
pub use self::middleware::{Middleware, Next};
pub use self::returns::Returns;
pub(crate) use self::returns::{Replies, ReplyWriter};
