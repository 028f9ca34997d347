//! Invoking a handler with its span, its timeout, the app's middleware and panic isolation.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};

use futures_util::FutureExt;
use tracing::Instrument;

use super::shared::Shared;
use crate::consumer::config::SubscriptionConfig;
use crate::handler::{Context, Next};
use crate::message::{HandlerOutcome, MessageInfo, OutcomeKind, Outcomes};
use crate::telemetry::metrics::Timer;
use crate::telemetry::trace;
use crate::time::run_with_lazy_timeout;

/// Runs `handler`, the call on `messages`. A panic or a timeout is a retry. `is_sampled` selects it for the histograms.
#[inline]
pub(super) async fn invoke_handler<F>(
    shared: &Shared,
    messages: &[MessageInfo],
    is_sampled: bool,
    handler: Pin<&mut F>,
) -> Outcomes
where
    F: Future<Output = Outcomes> + Send,
{
    let config = &*shared.config;
    let timeout = config.settings.timeout;
    let timer = Timer::start_if(is_sampled);
    let mut reason_label = "error";
    let outcomes = {
        let mut handler = pin!(async {
            AssertUnwindSafe(handler).catch_unwind().await.unwrap_or_else(|panic| {
                reason_label = "panic";
                create_panic_outcomes("the handler", &*panic)
            })
        });
        let span =
            trace::create_process_span(config.producer.system, &config.topic.name, &config.group, messages);
        if config.middleware.is_empty() && span.is_none() {
            run_with_lazy_timeout(timeout, handler.as_mut()).await
        } else {
            let call = Box::pin(run_middleware(config, messages, handler.as_mut()).instrument(span));
            run_with_lazy_timeout(timeout, call).await
        }
    };
    let outcomes = outcomes.unwrap_or_else(|| {
        reason_label = "timeout";
        HandlerOutcome::retry_with_reason(format_args!("the handler timed out after {timeout:?}")).into()
    });
    let metrics = &shared.reporter.metrics;
    metrics.record_call(timer, messages);
    if !outcomes.all(HandlerOutcome::is_ack) {
        metrics.count_failed(reason_label, outcomes.count(messages.len(), OutcomeKind::is_retry));
    }
    outcomes
}

async fn run_middleware(
    config: &SubscriptionConfig,
    messages: &[MessageInfo],
    handler: Pin<&mut (dyn Future<Output = Outcomes> + Send + '_)>,
) -> Outcomes {
    if config.middleware.is_empty() {
        return handler.await;
    }
    let context = Context::new(&config.topic.name, &config.group, messages);
    let next = Next { context: &context, remaining: &config.middleware, handler };
    let result = AssertUnwindSafe(next.run()).catch_unwind().await;
    result.map_or_else(|panic| create_panic_outcomes("a middleware", &*panic), Outcomes::Each)
}

fn create_panic_outcomes(component: &str, panic: &(dyn Any + Send)) -> Outcomes {
    HandlerOutcome::retry_with_reason(format_args!("{component} panicked: {}", get_panic_message(panic)))
        .into()
}

pub(super) fn get_panic_message(panic: &(dyn Any + Send)) -> &str {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    message.or_else(|| panic.downcast_ref().copied()).unwrap_or("no message")
}
