//! Code that wraps every handler of an app.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::context::Context;
use crate::message::{HandlerOutcome, Outcomes};

/// Wraps each handler call, whether of one message or of a batch. Add it with
/// [`Consignor::middleware`](crate::Consignor::middleware).
///
/// ```
/// # use consignor::prelude::*;
/// struct RequireTenant;
///
/// impl Middleware for RequireTenant {
///     async fn call(&self, ctx: &Context<'_>, next: Next<'_>) -> Vec<HandlerOutcome> {
///         if ctx.messages().iter().all(|message| message.headers().get("tenant").is_some()) {
///             return next.run().await;
///         }
///         // The messages with a tenant are handled again immediately, in a separate call.
///         let outcome = |message: &MessageInfo| match message.headers().get("tenant") {
///             Some(_) => HandlerOutcome::defer(std::time::Duration::ZERO),
///             None => HandlerOutcome::reject("no tenant"),
///         };
///         ctx.messages().iter().map(outcome).collect()
///     }
/// }
/// ```
pub trait Middleware: Send + Sync + 'static {
    /// Returns one outcome for each of `ctx.messages()`, usually those of [`next.run()`](Next::run). The runtime
    /// treats them as the handler's own, and the handler's timeout covers this too.
    fn call(&self, ctx: &Context<'_>, next: Next<'_>) -> impl Future<Output = Vec<HandlerOutcome>> + Send;
}

pub(crate) trait BoxedMiddleware: Send + Sync {
    fn call<'a>(&'a self, next: Next<'a>) -> BoxFuture<'a, Vec<HandlerOutcome>>;
}

impl<M: Middleware> BoxedMiddleware for M {
    fn call<'a>(&'a self, next: Next<'a>) -> BoxFuture<'a, Vec<HandlerOutcome>> {
        Box::pin(Middleware::call(self, next.context, next))
    }
}

/// The remaining middleware, followed by the handler.
pub struct Next<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) remaining: &'a [Arc<dyn BoxedMiddleware>],
    pub(crate) handler: Pin<&'a mut (dyn Future<Output = Outcomes> + Send + 'a)>,
}

impl Next<'_> {
    /// Runs the remaining middleware and the handler, and returns each message's outcome. A handler's error or panic is a retry.
    pub async fn run(self) -> Vec<HandlerOutcome> {
        match self.remaining.split_first() {
            Some((first, remaining)) => first.call(Next { remaining, ..self }).await,
            None => match self.handler.await {
                Outcomes::All(outcome) => vec![outcome; self.context.messages().len()],
                Outcomes::Each(outcomes) => outcomes,
            },
        }
    }
}
