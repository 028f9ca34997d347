//! The mapping from slots to primaries, and the commands that discover it.

use consignor_transport::Error;
use redis::cluster_routing::Slot;
use redis::{FromRedisValue, cmd};

use super::connect::Connection;
use crate::config::url::Node;
use crate::error::create_protocol_error;
use crate::wire::slots::{ANY_SLOT, SlotMap};

pub(crate) enum ServerTopology {
    Standalone(Node),
    /// The primary that the sentinels report.
    Sentinel(Node),
    Cluster(SlotMap),
}

impl ServerTopology {
    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    pub(crate) fn get_primary(&self, slot: Slot) -> Result<&Node, Error> {
        match self {
            Self::Standalone(node) | Self::Sentinel(node) => Ok(node),
            Self::Cluster(slot_map) => slot_map.get_primary(slot).ok_or_else(|| {
                Error::connection(format!("no node of the cluster serves the stream's {slot:?}"))
            }),
        }
    }

    pub(crate) fn list_one_slot_per_primary(&self) -> Vec<Slot> {
        match self {
            Self::Standalone(_) | Self::Sentinel(_) => vec![ANY_SLOT],
            Self::Cluster(slot_map) => slot_map.list_one_slot_per_primary(),
        }
    }

    pub(crate) fn contains_node(&self, node: &Node) -> bool {
        match self {
            Self::Standalone(primary) | Self::Sentinel(primary) => primary == node,
            Self::Cluster(slot_map) => slot_map.nodes().contains(node),
        }
    }
}

/// Returns the primary that `sentinel` monitors under the name `service`.
pub(crate) async fn query_sentinel(sentinel: &Connection, service: &str) -> Result<Node, Error> {
    let node = &sentinel.node;
    let reply =
        sentinel.query_if_supported(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service)).await?;
    let reply = reply.ok_or_else(|| {
        Error::invalid(format!("{node} is not a sentinel, or the user lacks permission to run SENTINEL"))
    })?;
    let (host, port) = FromRedisValue::from_redis_value(reply).map_err(|_| {
        Error::invalid(format!("the sentinel {node} does not monitor the service `{service}`"))
    })?;
    Ok(Node::Tcp(host, port))
}

/// Returns `None` if `seed` is not in a cluster, or the user may run neither `CLUSTER SHARDS` nor `CLUSTER SLOTS`.
pub(crate) async fn fetch_slot_map(seed: &Connection, is_tls: bool) -> Result<Option<SlotMap>, Error> {
    let parse_shards = |reply| {
        SlotMap::parse_shards(&reply, &seed.node, is_tls)
            .ok_or_else(|| create_protocol_error("CLUSTER SHARDS"))
    };
    let slot_map =
        seed.query_if_supported(cmd("CLUSTER").arg("SHARDS")).await?.map(parse_shards).transpose()?;
    // Redis 6.2 has only the deprecated command, which also identifies every primary after a failover.
    if slot_map.as_ref().is_none_or(|slot_map| slot_map.is_incomplete)
        && let Some(reply) = seed.query_if_supported(cmd("CLUSTER").arg("SLOTS")).await?
    {
        let slot_map = SlotMap::parse_slots(&reply, &seed.node);
        return slot_map.map(Some).ok_or_else(|| create_protocol_error("CLUSTER SLOTS"));
    }
    Ok(slot_map)
}
