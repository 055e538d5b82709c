//! cpuherd's connections to the runtime, the kubelet and the API server.
//!
//! Every call here blocks, or hands its work to a plain thread. Nothing here decides anything.

pub mod api;
pub mod devices;
pub mod http;
pub mod nri;
