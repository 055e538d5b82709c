//! Linux under a given root.
