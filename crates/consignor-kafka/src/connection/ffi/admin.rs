//! Admin requests that the `rdkafka` crate lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::time::Duration;
use std::{ptr, slice};

use consignor_transport::Error;
use rdkafka::bindings as c;
use rdkafka::client::{Client, ClientContext};
use rdkafka::error::RDKafkaErrorCode as Code;

use crate::connection::ffi::client::to_timeout_millis;
use crate::error::{classify_error, create_timeout_error};
use crate::wire::pointer::copy_c_string;

/// Returns the topics on which `group` has committed offsets, or none without the permission to describe it. Blocks for
/// the coordinator's response.
pub(crate) fn list_group_topics<C: ClientContext>(
    client: &Client<C>,
    group: &str,
    timeout: Duration,
) -> Result<BTreeSet<String>, Error> {
    let Ok(group) = CString::new(group) else { return Ok(BTreeSet::new()) };
    let mut topics = BTreeSet::new();
    // SAFETY: the client is alive, and the call copies the request. All data that is read belongs to the event, which
    // is destroyed last. librdkafka keeps the queue alive for a late response.
    unsafe {
        let queue = c::rd_kafka_queue_new(client.native_ptr());
        let mut request = c::rd_kafka_ListConsumerGroupOffsets_new(group.as_ptr(), ptr::null());
        c::rd_kafka_ListConsumerGroupOffsets(client.native_ptr(), &mut request, 1, ptr::null(), queue);
        c::rd_kafka_ListConsumerGroupOffsets_destroy(request);
        let event = c::rd_kafka_queue_poll(queue, to_timeout_millis(timeout));
        c::rd_kafka_queue_destroy(queue);
        if event.is_null() {
            return Err(create_timeout_error(format_args!("offset listing of group {group:?}"), timeout));
        }
        let result = c::rd_kafka_event_ListConsumerGroupOffsets_result(event);
        let mut count = 0;
        let groups = if result.is_null() {
            ptr::null_mut()
        } else {
            c::rd_kafka_ListConsumerGroupOffsets_result_groups(result, &mut count)
        };
        if count > 0
            && let Some(list) =
                c::rd_kafka_group_result_partitions(*groups).as_ref().filter(|list| list.cnt > 0)
        {
            let partitions = slice::from_raw_parts(list.elems, list.cnt as usize);
            topics.extend(
                partitions
                    .iter()
                    .filter(|partition| partition.offset >= 0)
                    .map(|partition| copy_c_string(partition.topic)),
            );
        }
        c::rd_kafka_event_destroy(event);
    }
    Ok(topics)
}

/// Sets `properties` of `topic`, and blocks for the response. Unlike `AlterConfigs`, this preserves other properties.
pub(crate) fn set_topic_properties<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    properties: &BTreeMap<&str, String>,
    timeout: Duration,
) -> Result<(), Error> {
    // Topic names, property names and these values have no NUL.
    let to_c_string = |text: &str| CString::new(text).unwrap_or_default();
    // SAFETY: the client is alive, and each call copies its arguments. All that is read belongs to the event, which is
    // destroyed last. A late response goes to a queue that librdkafka keeps alive for it.
    let code: Code = unsafe {
        let kind = c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let mut resource = c::rd_kafka_ConfigResource_new(kind, to_c_string(topic).as_ptr());
        for (key, value) in properties {
            let operation = c::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET;
            let key = to_c_string(key);
            let value = to_c_string(value);
            let error = c::rd_kafka_ConfigResource_add_incremental_config(
                resource,
                key.as_ptr(),
                operation,
                value.as_ptr(),
            );
            c::rd_kafka_error_destroy(error);
        }
        let queue = c::rd_kafka_queue_new(client.native_ptr());
        c::rd_kafka_IncrementalAlterConfigs(client.native_ptr(), &mut resource, 1, ptr::null(), queue);
        c::rd_kafka_ConfigResource_destroy(resource);
        let event = c::rd_kafka_queue_poll(queue, to_timeout_millis(timeout));
        c::rd_kafka_queue_destroy(queue);
        if event.is_null() {
            return Err(create_timeout_error(
                format_args!("configuration change of topic {topic:?}"),
                timeout,
            ));
        }
        let mut code = c::rd_kafka_event_error(event).into();
        let mut resource_count = 0;
        let result = c::rd_kafka_event_IncrementalAlterConfigs_result(event);
        if code == Code::NoError && !result.is_null() {
            let resources = c::rd_kafka_IncrementalAlterConfigs_result_resources(result, &mut resource_count);
            code = match resource_count {
                1 => c::rd_kafka_ConfigResource_error(*resources).into(),
                _ => Code::BadMessage,
            };
        }
        c::rd_kafka_event_destroy(event);
        code
    };
    match code {
        Code::NoError => Ok(()),
        _ => Err(classify_error(code, format_args!("cannot configure the topic `{topic}`: {code}"))),
    }
}
