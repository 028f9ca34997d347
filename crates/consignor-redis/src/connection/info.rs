//! Validating a server's version and eviction policy.

use consignor_transport::Error;
use redis::InfoDict;

/// This version added `NOMKSTREAM`, `MINID` and `XPENDING ... IDLE`. Valkey reports itself as 7.2.
const MIN_VERSION: (u32, u32) = (6, 2);

/// Validates the reply to `INFO`. A missing field passes.
pub(crate) fn validate_server(info: &InfoDict, allow_eviction: bool) -> Result<(), Error> {
    if let Some(version) = info.get::<String>("redis_version")
        && parse_version(&version).is_some_and(|version| version < MIN_VERSION)
    {
        return Err(Error::invalid(format!("the server is Redis {version}; Consignor needs 6.2 or later")));
    }
    // A `volatile-*` policy never evicts streams, which have no expiry. Evicting a lock or a commit marker is safe.
    if let Some(policy) = info.get::<String>("maxmemory_policy")
        && policy.starts_with("allkeys")
        && info.get("maxmemory") != Some(0_u64)
        && !allow_eviction
    {
        return Err(Error::invalid(format!(
            "the server's maxmemory-policy is {policy}, which deletes whole streams when memory is full; \
             set it to noeviction, or accept the loss with `RedisBroker::allow_eviction`"
        )));
    }
    Ok(())
}

/// Returns the major and the minor version.
fn parse_version(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.split('.').map(|part| part.parse().ok());
    Some((parts.next()??, parts.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_error_text(info: &str) -> String {
        validate_server(&InfoDict::new(info), false).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn an_old_server_is_an_error() {
        assert!(
            get_error_text("# Server\r\nredis_version:6.0.16\r\n").contains("6.0.16; Consignor needs 6.2")
        );
        for version in ["6.2.0", "7.0.15", "10.1.0", "unknown"] {
            assert_eq!(get_error_text(&format!("redis_version:{version}\r\ncluster_enabled:0\r\n")), "");
        }
    }

    #[test]
    fn only_a_policy_that_can_evict_streams_is_an_error() {
        let format_info = |limit, policy| format!("maxmemory:{limit}\r\nmaxmemory_policy:{policy}\r\n");
        assert!(get_error_text(&format_info(100, "allkeys-lru")).contains("allkeys-lru"));
        assert!(validate_server(&InfoDict::new(&format_info(100, "allkeys-lru")), true).is_ok());
        assert_eq!(get_error_text(&format_info(0, "allkeys-lru")), "");
        assert_eq!(get_error_text(&format_info(100, "volatile-lru")), "");
    }
}
