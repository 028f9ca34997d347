//! The peak resident set size of this process. It is available only on Linux.

use std::fs;

#[cfg(target_env = "gnu")]
// SAFETY: this is glibc's signature, and the function only releases memory that is free.
unsafe extern "C" {
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

/// Resets the peak to the current usage, so that a consumer's peak excludes the publishing of its backlog.
pub fn reset() {
    #[cfg(target_env = "gnu")]
    malloc_trim(0);
    fs::write("/proc/self/clear_refs", "5").ok();
}

pub fn read_megabytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: f64 = value.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}
