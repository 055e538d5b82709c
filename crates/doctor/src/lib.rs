//! From a snapshot of a node to findings and repairs. No I/O.
