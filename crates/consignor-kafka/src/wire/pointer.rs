//! Conversions of pointers that librdkafka returns.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

/// # Safety
/// The pointer is null, or points to a C string.
pub(crate) unsafe fn copy_c_string(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: guaranteed by the caller.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// # Safety
/// The pointer is null, or points to `len` bytes that live for `'a`.
pub(crate) unsafe fn borrow_bytes<'a>(pointer: *const c_void, len: usize) -> Option<&'a [u8]> {
    // SAFETY: guaranteed by the caller.
    (!pointer.is_null()).then(|| unsafe { slice::from_raw_parts(pointer.cast(), len) })
}
