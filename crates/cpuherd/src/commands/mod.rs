//! One module for each command.

pub mod config;
pub mod plan;
pub mod topology;
