//! Spans, named by OpenTelemetry's messaging conventions, and with the `otel` feature the W3C trace context that
//! links them across the broker.

use consignor_transport::HeaderBuf;
use tracing::{Span, field, info_span};

use crate::message::MessageInfo;

/// The span of a publish call.
pub(crate) fn create_send_span(system: &'static str, topic: &str, message_count: usize) -> Span {
    info_span!(
        "send",
        otel.name = format_args!("send {topic}"),
        otel.kind = "producer",
        messaging.system = system,
        messaging.operation.name = "send",
        "messaging.operation.type" = "send",
        messaging.destination.name = topic,
        messaging.batch.message_count = (message_count > 1).then_some(message_count as i64),
    )
}

/// The span of a handler call: a child of its message's span, or for a batch, linked to each message's span.
#[inline]
pub(crate) fn create_process_span(
    system: &'static str,
    topic: &str,
    group: &str,
    messages: &[MessageInfo],
) -> Span {
    if !tracing::span_enabled!(tracing::Level::INFO) {
        return Span::none();
    }
    let span = info_span!(
        parent: None,
        "process",
        otel.name = format_args!("process {topic}"),
        otel.kind = "consumer",
        messaging.system = system,
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = topic,
        messaging.consumer.group.name = group,
        messaging.message.id = field::Empty,
        messaging.batch.message_count = (messages.len() > 1).then_some(messages.len() as i64),
    );
    #[cfg(feature = "otel")]
    w3c::link_to_producers(&span, messages);
    if let [message] = messages {
        span.record("messaging.message.id", message.id());
    }
    span
}

/// Adds the current span's trace context to a record's headers, unless they have one.
#[inline]
pub(crate) fn inject_context(_headers: &mut HeaderBuf) {
    #[cfg(feature = "otel")]
    w3c::inject(_headers);
}

#[cfg(feature = "otel")]
mod w3c {
    use consignor_transport::{HeaderBuf, Headers, TRACE_HEADERS};
    use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
    use opentelemetry::trace::TraceContextExt;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::message::MessageInfo;

    struct Carrier<H>(H);

    impl Extractor for Carrier<Headers<'_>> {
        fn get(&self, name: &str) -> Option<&str> {
            self.0.get_str(name)
        }

        fn keys(&self) -> Vec<&str> {
            TRACE_HEADERS.to_vec()
        }
    }

    impl Injector for Carrier<&mut HeaderBuf> {
        fn set(&mut self, name: &str, value: String) {
            if !value.is_empty() {
                self.0.set(name, value.as_bytes());
            }
        }
    }

    pub(super) fn inject(headers: &mut HeaderBuf) {
        let span = Span::current();
        if !span.is_none() && headers.view().get(TRACE_HEADERS[0]).is_none() {
            TraceContextPropagator::new().inject_context(&span.context(), &mut Carrier(headers));
        }
    }

    pub(super) fn link_to_producers(span: &Span, messages: &[MessageInfo]) {
        let extract_context = |message: &MessageInfo| {
            TraceContextPropagator::new()
                .extract_with_context(&Default::default(), &Carrier(message.headers()))
        };
        if let [message] = messages {
            // This fails only if no OpenTelemetry layer is installed.
            let _ = span.set_parent(extract_context(message));
            return;
        }
        let mut links: Vec<_> =
            messages.iter().map(|message| extract_context(message).span().span_context().clone()).collect();
        links.dedup();
        links.into_iter().for_each(|producer| span.add_link(producer));
    }
}
