//! One module for each command.

pub mod config;
pub mod daemon;
pub mod plan;
pub mod reload;
pub mod reset;
pub mod resize;
pub mod run;
pub mod status;
pub mod stop;
pub mod topology;
