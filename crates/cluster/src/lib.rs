//! What cpuherd says to the rest of a Kubernetes node, and hears from it.
//!
//! Every call here blocks, or hands its work to a plain thread. Nothing here decides anything.

pub mod api;
pub mod devices;
pub mod http;
pub mod nri;
