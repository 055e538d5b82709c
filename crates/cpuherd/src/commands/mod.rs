//! One module for each command.

pub mod plan;
pub mod topology;
