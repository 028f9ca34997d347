//! Detection of stream and consumer settings under which a group would lose messages, or receive none.

use consignor_transport::{Start, SubscriptionSpec};
use serde_json::Value;

use crate::wire::consumer_info::get_single_filter;
use crate::wire::json::parse_u64;
use crate::wire::stream_info::StreamInfo;
use crate::wire::subject::{matches_subject, may_match_pattern};

/// Describes the first unsupported setting of the consumer `config`, with the remedy, as a predicate for "consumer X".
/// `is_external` is true for a consumer that was named with `existing_consumer`.
pub(super) fn find_incompatibility(
    stream: &StreamInfo,
    config: &Value,
    spec: &SubscriptionSpec,
    is_external: bool,
) -> Option<String> {
    let subject = &*spec.address;
    let filter = get_single_filter(config).unwrap_or_default();
    let transform = stream.find_transform(subject);
    if let Some(destination) = transform
        && !(is_external && may_match_pattern(filter, destination))
    {
        return Some(format!(
            "would receive nothing, since the stream's `subject_transform` stores that subject as {destination:?}; \
             create a consumer that filters on the stored subject, and name it with `.existing_consumer(..)`"
        ));
    }

    let is_interest_stream = stream.retention_policy() == "interest";
    let inherited_threshold = &stream.config()["consumer_limits"]["inactive_threshold"];
    let can_expire = parse_u64(&config["inactive_threshold"]) > 0 || parse_u64(inherited_threshold) > 0;
    let requirements = [
        (config["deliver_subject"].is_null(), "must be a pull consumer; remove `deliver_subject`"),
        (config["ack_policy"] == "explicit", "must have the `ack_policy` `explicit`"),
        (is_external || filter == subject, "must have exactly that subject as its `filter_subject`"),
        (
            transform.is_some() || matches_subject(filter, subject),
            "must have no `filter_subject`, or one that matches that subject",
        ),
        (parse_u64(&config["max_deliver"]) == 0, "must not limit deliveries; remove `max_deliver`"),
        (config["backoff"].is_null(), "must have no `backoff`"),
        (config["headers_only"] != true, "must deliver payloads; disable `headers_only`"),
        (
            config["priority_policy"] != "pinned_client",
            "must not have the `priority_policy` `pinned_client`; use `overflow`, `prioritized` or none",
        ),
        (
            !(can_expire && is_interest_stream),
            "would be deleted after its `inactive_threshold`, and the interest stream would then discard the group's \
             messages; remove `inactive_threshold` from the consumer and from the stream's `consumer_limits`",
        ),
        (
            !(can_expire && spec.start == Start::Newest && !is_external),
            "would be deleted after its `inactive_threshold`, and `Start::Newest` would then skip the group's \
             backlog; use `Start::Oldest`, or remove `inactive_threshold` from the consumer and from the stream's \
             `consumer_limits`",
        ),
    ];
    requirements.into_iter().find(|(is_met, _)| !is_met).map(|(_, description)| description.into())
}
