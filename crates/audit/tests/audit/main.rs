//! Two samples of a made-up node, a second apart, and what is concluded from them.
#![expect(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod causes;
mod node;
mod threads;
