//! Manifests and settings, from text to the model, with positions for errors. No I/O.
