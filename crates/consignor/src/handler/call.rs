//! How a `#[subscriber]` function is both callable and a [`Definition`].
//!
//! The attribute keeps the function's parameters, and wraps its future in a [`HandlerCall`] whose type parameter
//! identifies the definition. The name stays a `fn`, since a unit struct would break `let name = ..` in its module.

use std::marker::PhantomData;

use super::definition::{Definition, Subscriber};
use super::handle::Input;

/// The result of calling a `#[subscriber]` function directly, as in a unit test. Await it for the function's result.
///
/// ```
/// # use consignor::prelude::*;
/// # #[derive(serde::Deserialize)] struct Order { quantity: u32 }
/// #[subscriber("orders")]
/// async fn validate(order: &Order) -> HandlerOutcome {
///     if order.quantity == 0 { HandlerOutcome::reject("empty order") } else { HandlerOutcome::ack() }
/// }
///
/// # #[tokio::main] async fn main() {
/// assert!(validate(&Order { quantity: 1 }).await.is_ack());
/// # }
/// ```
#[must_use = "a handler does nothing unless it is awaited"]
pub struct HandlerCall<Handler, F> {
    future: F,
    _handler: PhantomData<fn() -> Handler>,
}

impl<Handler, F> HandlerCall<Handler, F> {
    #[doc(hidden)]
    pub fn new(future: F) -> Self {
        Self { future, _handler: PhantomData }
    }
}

impl<Handler, F: Future> IntoFuture for HandlerCall<Handler, F> {
    type Output = F::Output;
    type IntoFuture = F;

    fn into_future(self) -> F {
        self.future
    }
}

/// Implemented by the handler type that `#[subscriber]` generates.
#[doc(hidden)]
pub trait DefineSubscriber: Sized {
    type In: ?Sized + Input;
    type Needs;
    type Mode;

    fn define() -> Subscriber<Self, Self::In, Self::Needs, Self::Mode>;
}

/// Implements `Definition` for functions with each number of parameters, up to that of the list.
macro_rules! impl_definition {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<Function, H, F, $first, $($rest),*> Definition<($first, $($rest,)*)> for Function
        where
            Function: FnOnce($first, $($rest),*) -> HandlerCall<H, F>,
            H: DefineSubscriber,
        {
            type Handler = H;
            type In = H::In;
            type Needs = H::Needs;
            type Mode = H::Mode;

            fn build(self) -> Subscriber<H, H::In, H::Needs, H::Mode> {
                H::define()
            }
        }
        impl_definition!($($rest)*);
    };
}

// The message, six slots, the state and the context.
impl_definition!(P1 P2 P3 P4 P5 P6 P7 P8 P9);
