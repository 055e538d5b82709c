//! Keeps the static C library from loading the host's NSS modules, which would crash it.
//!
//! Users and groups come from `getent`. That leaves host names, for the API server.

use std::ffi::{c_char, c_int};

#[expect(unsafe_code)]
unsafe extern "C" {
    /// Replaces a line of `nsswitch.conf` for this process. It is declared in `nss.h`.
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

/// Since glibc 2.34 these two sources are built in. The caller has no other thread yet.
#[expect(unsafe_code)]
pub fn load_no_modules() {
    // SAFETY: both strings end in NUL, and no lookup is under way.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
